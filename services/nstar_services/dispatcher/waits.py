"""What a sweep with no worker waits behind, in words: whose sweeps, and why."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from nstar.status import OPERATOR
from nstar_services.dispatcher.sweep import ActiveSweep
from nstar_services.dispatcher.turns import Standing, Turns

MOST_TOLD = 20
"""Of one owner's sweeps. The rest get words that do not change, or each turn would rewrite all."""
MOST_NAMED = 2


def behind(
    wanting: Sequence[ActiveSweep], holders: Collection[ActiveSweep], turns: Turns, gpus: float
) -> dict[ActiveSweep, str]:
    """Words for each sweep that wants this kind of worker, while ``holders`` have them."""
    places = {sweep: turns.standing(sweep, gpus) for sweep in {*wanting, *holders}}
    queues: defaultdict[str, list[ActiveSweep]] = defaultdict(list)
    for sweep in sorted(places, key=places.__getitem__):
        queues[sweep.header.owner].append(sweep)
    named = queues.keys() != {OPERATOR}
    rivals = {*holders, *(queue[0] for queue in queues.values())}
    words = {}
    for owner, queue in queues.items():
        for position, sweep in enumerate(queue):
            if position >= MOST_TOLD:
                whose = f"{owner}'s" if named else "other"
                words[sweep] = (
                    f"behind {MOST_TOLD} or more of {whose} sweeps (their turns come first)"
                )
            elif sweep not in holders:
                ahead = (s for s in rivals if s in holders or places[s] < places[sweep])
                others = sorted({*ahead, *queue[:position]}, key=lambda s: s.header.number)
                groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
                for other in others:
                    why = _why(places[other], places[sweep], own=other.header.owner == owner)
                    groups[other.header.owner, why].append(other.id)
                parts = (
                    f"{_sweeps(whose if named else None, ids)} ({why})"
                    for (whose, why), ids in groups.items()
                )
                words[sweep] = f"behind {' and '.join(parts)}"
    return words


def _why(theirs: Standing, mine: Standing, *, own: bool) -> str:
    if theirs > mine:
        return "a job under way"
    if own:
        return "higher priority" if theirs.deference < mine.deference else "sweeps take turns"
    return "put first by the operator" if theirs.urgency < mine.urgency else "people take turns"


def _sweeps(owner: str | None, ids: Sequence[str]) -> str:
    whose = f"{owner}'s " if owner else ""
    if len(ids) > MOST_NAMED:
        return f"{whose}sweep {ids[0]} and {len(ids) - 1} more"
    return f"{whose}sweep{'s' * (len(ids) > 1)} {', '.join(ids)}"
