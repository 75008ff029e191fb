"""The folder in which the pieces of kernels' features are kept, each under its own name."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from nstar.atomic import replacing
from nstar.settings import Settings
from nstar.spec.pieces import Piece, pieces
from nstar.spec.sweep import SweepSpec
from nstar_services.executors.messages import Need


class PieceFolder:
    def __init__(self, settings: Settings) -> None:
        self._folder = settings.home / "features"

    def has(self, piece: Piece) -> bool:
        return self._path(piece) is not None

    def put(self, name: str, content: bytes) -> None:
        with replacing(self._folder / name) as file:
            file.write(content)

    def needs(self, wanted: Iterable[Piece]) -> tuple[Need, ...]:
        """A worker computes for itself what is not there."""
        return tuple(
            Need(piece.name, partial(nullcontext, self._path(piece)), label="stored features")
            for piece in wanted
        )

    def prune(self, unended: Iterable[SweepSpec]) -> int:
        """Remove all that these sweeps cannot need. The bytes that this frees come back."""
        kept = {
            piece.name
            for spec in unended
            for arm in spec.arms
            for x in spec.values_of(arm)
            for device in ("cpu", "cuda")
            for piece in pieces(spec.recipe(arm, x, device=device))
        }
        freed = 0
        for path in self._folder.glob("*"):
            if path.name.partition(".")[0] not in kept:
                with suppress(FileNotFoundError):
                    size = path.stat().st_size
                    path.unlink()
                    freed += size
        return freed

    def _path(self, piece: Piece) -> Path | None:
        """None for one that is cut short too, which is then made again."""
        with suppress(OSError):
            if (path := self._folder / piece.name).stat().st_size >= piece.least_bytes:
                return path
        return None
