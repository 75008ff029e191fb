"""A sweep as people read it: a page, figures, and the files behind them."""

from nstar.report.study import Study

__all__ = ["Study"]
