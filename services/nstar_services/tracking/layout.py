"""The runs that show one sweep: the sweep, its arms, and each arm at each x.

MLflow cannot take a metric back, so only final values are laid out. While a sweep runs, those are
the cells whose seeds have all finished; n* and the exponents wait for its end.
"""

import csv
import io
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from nstar.estimates import ArmResults, BaseResults, Curve, Estimate, Threshold
from nstar.report import Study, wording
from nstar.report.content import median_trace
from nstar.spec.sweep import SweepSpec
from nstar.status import Status
from nstar.trials import Trace
from nstar_services.tracking import names
from nstar_services.tracking.backend import Point
from nstar_services.tracking.mirror import ARM_TAG, D_TAG, SWEEP_TAG, X_TAG, Run

_RUN_STATUS = {
    "queued": "SCHEDULED",
    "paused": "SCHEDULED",
    "running": "RUNNING",
    "succeeded": "FINISHED",
    "partial": "FAILED",
    "failed": "FAILED",
    "cancelled": "KILLED",
}
_NOTE = "mlflow.note.content"


@dataclass
class Layout:
    """Made from what the database holds of a sweep."""

    status: Status
    spec: SweepSpec
    results: BaseResults | None = None
    """None until a trial has finished."""
    study: Study | None = None
    """None until the sweep has ended."""
    files: Callable[[], Mapping[str, bytes]] | None = None
    """Makes the study's files."""

    def __post_init__(self) -> None:
        # Times come from the database, so that logging a point again changes nothing.
        self._started = _milliseconds(self.status.created_at)
        self._ended = None
        self._failed: set[tuple[str, float]] = set()
        if self.study is not None:
            self._ended = _milliseconds(self.status.ended_at or self.status.created_at)
            failed = self.study.table[self.study.table["state"] == "failed"]
            self._failed = set(zip(failed["arm"], failed["x"], strict=True))

    def sweep(self) -> Run:
        study, results = self.study, self.results
        arms = {}
        if results is not None:
            arms = {label: results.arms.get(label, ArmResults()) for label in self.spec.arms}
        tags: dict[str, str] = {"nstar.state": self.status.state}
        scalars: list[Point] = []
        if study is not None:
            one_x = wording.at_one_x(study.results)
            for label, arm in arms.items():
                rate = arm.curves[0].rate if one_x and arm.curves else None
                for key, found in {
                    "exponent": arm.exponent,
                    "base": arm.base,
                    "rate": rate,
                }.items():
                    scalars += self._scalar(
                        f"{key}/{names.key(label)}", found.value if found else None
                    )
            codes = {warning.code for arm in arms.values() for warning in arm.warnings}
            notes = [f"{label}: {line}" for label, arm in arms.items() for line in _caveats(arm)]
            faults = [f"Fault: {each.message}" for _, each in wording.by_cause(self.status.faults)]
            findings = [
                f"{label}: {sentence}"
                for label, arm in arms.items()
                for sentence in wording.findings(study.results, arm)
            ]
            words = _note([*findings, *faults, *self.status.notices, *notes])
            tags |= {
                "nstar.metric": study.results.metric,
                "nstar.warnings": ", ".join(sorted(codes)),
                _NOTE: f"{_summary(study.results)}\n\n{words}".strip(),
            }
        return self._run(
            self.spec.name,
            failed=True,
            tags=tags,
            params=_params(self.spec.model_dump(mode="json", exclude={"name", "arms", "priority"})),
            scalars=tuple(scalars),
            files=self.files,
            children=tuple(self._arm(label, arm) for label, arm in arms.items()),
        )

    def _arm(self, label: str, arm: ArmResults) -> Run:
        failed_at = {x for failed, x in self._failed if failed == label}
        tags = {ARM_TAG: label, "nstar.priors": " ".join(arm.priors)}
        curves: list[Point] = []
        scalars: list[Point] = []
        if self._ended is not None:
            for key, estimate in (("exponent", arm.exponent), ("norm_exponent", arm.norm_exponent)):
                scalars += self._estimate(key, estimate)
            scalars += self._estimate("base", arm.base)
            if tested := arm.expectation:
                scalars += self._estimate("expectation_constant", tested.constant)
                tags["nstar.expectation"] = tested.verdict
            for verdict in ("consistent", "rejected"):
                laws = (law for law, own in arm.usual_laws.items() if own == verdict)
                tags[f"nstar.laws_{verdict}"] = ", ".join(laws)
            scalars += self._scalar("theory_exponent", arm.theory_exponent)
            for at in (at for at in arm.thresholds if at.censored is None):  # a bound is no value
                values = {"n_star": at.n, "n_star_low": at.low, "n_star_high": at.high}
                curves += self._at_x(label, at.x, values | {"param_norm_at_n_star": at.param_norm})
            for at in (at for at in arm.thresholds if at.steps or at.lr):
                curves += self._at_x(label, at.x, {"chosen_steps": at.steps, "chosen_lr": at.lr})
            for check in ("doubled_effort", "reduced_effort"):
                for at in (at for at in getattr(arm, check) if at.censored is None):
                    curves += self._at_x(label, at.x, {f"n_star_{check}": at.n})
            tags |= {f"nstar.warning.{w.code}": w.message for w in arm.warnings} | {
                "nstar.law": arm.law,
                "nstar.settled": "" if arm.settled is None else json.dumps(arm.settled),
                "nstar.warnings": ", ".join(warning.code for warning in arm.warnings),
                _NOTE: _note(_caveats(arm)),
            }
        curves_at = {curve.x: curve for curve in arm.curves}
        thresholds = {at.x: at for at in arm.thresholds}
        return self._run(
            label,
            failed=bool(failed_at) or not arm.curves,
            tags=tags,
            params=_params(self.spec.arms[label].model_dump(mode="json")),
            curves=tuple(dict.fromkeys(curves)),
            scalars=tuple(scalars),
            children=tuple(
                self._arm_at(label, x, curves_at.get(x), thresholds.get(x))
                for x in self.spec.values_of(label)
                if x in curves_at or x in failed_at
            ),
        )

    def _arm_at(self, label: str, x: float, curve: Curve | None, at: Threshold | None) -> Run:
        spec, study = self.spec, self.study
        d = str(spec.d_of(label, x))
        tags = {ARM_TAG: label, D_TAG: d} | ({X_TAG: str(x)} if spec.axis else {})
        curves = list(self._curve(curve)) if curve else []
        if study is not None and at is not None and at.censored:
            tags["nstar.censored"] = f"n* is {at.censored} {at.n:g}"
        files = None
        for cell, traces in study.traces.items() if study else ():
            if (cell.arm, cell.x) == (label, x):
                tags["nstar.trace_n"] = str(cell.n)
                for step, loss, norm in median_trace(traces.values()):
                    curves += self._points(step, {"trace/loss": loss, "trace/norm": norm})
                files = partial(_trace_file, cell.n, traces)
        _, model, training = spec.resolved(label, x)
        params = {"d": d} | _params(model.model_dump(mode="json"), f"{model.role}.")
        params |= _params(training.model_dump(mode="json"), "training.")
        return self._run(
            f"{label} {spec.axis_name}={x}",
            failed=(label, x) in self._failed,
            tags=tags,
            params=params | ({names.key(spec.axis_name): str(x)} if spec.axis else {}),
            curves=tuple(curves),
            files=files,
        )

    def _at_x(self, label: str, x: float, values: Mapping[str, float | None]) -> list[Point]:
        """A step is a whole number: x if every x is one, and otherwise x's rank, from 1."""
        xs = self.spec.values_of(label)
        step = int(x) if all(x == int(x) for x in xs) else xs.index(x) + 1
        return self._points(step, {**values, "x": x if self.spec.axis else None})

    def _run(self, name: str, *, failed: bool, tags: Mapping[str, str], **content: Any) -> Run:
        """``failed`` says whether this run has a share in the sweep's failure, if it failed."""
        status = _RUN_STATUS[self.status.state]
        return Run(
            name=names.name(name),
            status="FINISHED" if self.status.state == "partial" and not failed else status,
            started=self._started,
            ended=self._ended,
            tags={SWEEP_TAG: self.status.id, "nstar.owner": self.status.owner}
            | {k: names.value(v) for k, v in tags.items() if v},
            **content,
        )

    def _curve(self, curve: Curve) -> Iterator[Point]:
        columns = {names.key(name): values for name, values in curve.extras.items()} | {
            "test_error": curve.test_error,
            "test_error_q25": curve.test_error_q25,
            "test_error_q75": curve.test_error_q75,
            "train_error": curve.train_error,
            "param_norm": curve.param_norm,
        }
        for i, n in enumerate(curve.n):
            if self._ended is not None or curve.seeds[i] == self.spec.most_seeds:
                values = {key: column[i] for key, column in columns.items()}
                yield from self._points(n, values | {"diverged_seeds": curve.diverged[i] or None})

    def _points(self, step: int, values: Mapping[str, float | None]) -> list[Point]:
        return [
            Point(key, step, float(value), self._started)
            for key, value in values.items()
            if value is not None and math.isfinite(value)
        ]

    def _scalar(self, key: str, value: float | None) -> list[Point]:
        # Stamped with the end, so that the value after a retry outranks the one before it.
        return [] if value is None or self._ended is None else [Point(key, 0, value, self._ended)]

    def _estimate(self, key: str, estimate: Estimate | None) -> list[Point]:
        if estimate is None:
            return []
        parts = {key: estimate.value, f"{key}_low": estimate.low, f"{key}_high": estimate.high}
        return [point for name, value in parts.items() for point in self._scalar(name, value)]


def _milliseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1000)


def _caveats(arm: ArmResults) -> list[str]:
    priors = [f"Prior: {prior}" for prior in arm.priors]
    return priors + [f"Warning ({warning.code}): {warning.message}" for warning in arm.warnings]


def _summary(results: BaseResults) -> str:
    """What the sweep's link opens on: a table in Markdown of the exponents, or else the rates."""
    one_x, rows = wording.at_one_x(results), []
    for label, arm in results.arms.items():
        if arm.curves:
            slope = wording.estimated(arm.curves[0].rate if one_x else arm.exponent)
            sizes = wording.ends(results, [(at, at.n, at.censored) for at in arm.thresholds])
            rows.append([label, slope, *[wording.law(arm)] * (not one_x), sizes])
    slopes = (
        ["Error's rate in n, with 95% interval"]
        if one_x
        else ["Exponent, with 95% interval", "Law"]
    )
    head = ["Arm", *slopes, "n*"]
    # MLflow leaves no space between columns.
    lines = [f"| {'&emsp; | '.join(map(_escaped, row))} |" for row in [head, *rows]]
    lines.insert(1, "|" + " :-- |" * len(head))
    return "\n".join(lines) if rows else ""


def _note(lines: list[str]) -> str:
    """Paragraphs of Markdown."""
    return "\n\n".join(map(_escaped, lines))


def _escaped(text: str) -> str:
    """In Markdown, the users' labels stay text."""
    escapes = {ord(mark): f"&#{ord(mark)};" for mark in "\\`*[]<>&#|~"} | {ord("\n"): " "}
    return text.translate(escapes)


def _params(content: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    params: dict[str, str] = {}
    for name, value in content.items():
        if isinstance(value, dict):
            params |= _params(value, f"{prefix}{name}.")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value)
            params[names.key(prefix + name)] = names.value(text)
    return params


def _trace_file(n: int, traces: Mapping[int, Trace]) -> dict[str, bytes]:
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["n", "seed", "step", "loss", "norm"])
    for seed, trace in sorted(traces.items()):
        table.writerows(
            (n, seed, *row) for row in zip(trace.steps, trace.loss, trace.norm, strict=True)
        )
    return {"trace.csv": text.getvalue().encode()}
