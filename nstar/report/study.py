"""What a report is made from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from nstar.estimates import BaseResults
    from nstar.spec.sweep import SweepSpec
    from nstar.status import Status
    from nstar.trials import Cell, Trace


@dataclass(frozen=True, kw_only=True, eq=False)
class Study:
    """A sweep, or a table of trials run elsewhere, which has no spec and no status."""

    results: BaseResults
    table: pd.DataFrame
    """The trials table that ``results`` were computed from."""
    spec: SweepSpec | None = None
    status: Status | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    """The version of each package that took part, by name."""
    traces: Mapping[Cell, Mapping[int, Trace]] = field(default_factory=dict)
    """By seed, the training traces of the cell nearest n*, for each arm and x."""
