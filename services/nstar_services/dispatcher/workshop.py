"""The pieces of features that must be made before a curve's trials can run.

A piece is finished once its file is in place, so nothing else need be stored to go on after a kill.
"""

from collections import Counter
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from nstar.spec.pieces import Making, Piece, pieces, seconds_of
from nstar.spec.recipe import Recipe
from nstar_services.dispatcher.assignments import Assignment, Failure
from nstar_services.dispatcher.curve import ActiveCurve
from nstar_services.dispatcher.retries import Cause
from nstar_services.dispatcher.sweep import ActiveSweep
from nstar_services.executors.messages import WorkerReply
from nstar_services.pieces import PieceFolder


class Workshop:
    def __init__(self, folder: PieceFolder) -> None:
        self._folder = folder
        self._begun: set[str] = set()
        """The work that some worker is doing."""
        self._lacking: WeakKeyDictionary[ActiveCurve, tuple[str, dict[int, Piece]]]
        self._lacking = WeakKeyDictionary()
        """With the key that the curve then had, which a move to a CPU changes."""

    def lacking(self, curve: ActiveCurve) -> dict[int, Piece]:
        """By their places among the curve's pieces."""
        if not curve.missing:
            return {}
        key, lacked = self._lacking.get(curve, ("", {}))
        if key != curve.recipe.key:
            own = enumerate(pieces(curve.recipe))
            lacked = {at: piece for at, piece in own if not self._folder.has(piece)}
            self._lacking[curve] = curve.recipe.key, lacked
        return lacked

    def task(
        self, sweep: ActiveSweep, curve: ActiveCurve, beside: Sequence[ActiveCurve]
    ) -> Assignment | None:
        """The curve's next piece that can be begun, with all that share its work."""
        lacking = self.lacking(curve)
        ready = [0] if 0 in lacking else lacking
        if not (free := [place for place in ready if lacking[place].work not in self._begun]):
            return None
        place, together = free[0], dict[Piece, Recipe]()
        for other in (curve, *beside):
            if (piece := self.lacking(other).get(place)) and piece.work == lacking[place].work:
                together.setdefault(piece, other.recipe)
        return Assignment(
            sweep,
            curve,
            Making(tuple(together.values()), place),
            seconds=seconds_of(together),
            memory=curve.recipe.memory_bytes(1) * (curve.recipe.device == "cpu"),
        )

    def left(self, sweep: ActiveSweep) -> Counter[float]:
        """The tasks that it still needs, by the GPUs that their workers reserve."""
        curves = sweep.curves.values()
        work = {(c.gpus, piece.work) for c in curves for piece in self.lacking(c).values()}
        return Counter(gpus for gpus, _ in work)

    def begin(self, making: Making) -> None:
        self._begun.add(making.pieces[0].work)

    def end(self, making: Making, outcome: WorkerReply | Failure) -> WorkerReply | Failure:
        self._begun.discard(making.pieces[0].work)
        if isinstance(outcome, WorkerReply):
            try:
                for name, content in outcome.pieces.items():
                    self._folder.put(name, content)
                    for _, lacked in self._lacking.values():
                        if making.place in lacked and lacked[making.place].name == name:
                            del lacked[making.place]
            except OSError as error:
                return Failure(Cause.ERROR, f"Cannot store features: {error}")
        return outcome
