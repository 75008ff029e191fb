"""Do the intervals cover? Simulated studies with a known exponent, through the real estimator."""

import argparse
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from benchmarks.simulated import TARGET, Scenario, power_law, simulate
from nstar.analysis import analyse
from nstar.estimates import ArmResults, Estimate
from nstar.results import Results

LEAST_COVERAGE = 0.92
MOST_WIDTH = 2.0
MOST_BIAS = 0.05

CENSORED = (
    Scenario(name="Largest n at 0.8 of the last n*", cap=0.8),
    Scenario(name="Largest n at the last n*", cap=1.0),
    Scenario(name="Largest n at the last n*, scattered 20%", cap=1.0, scatter=0.2),
    Scenario(name="Largest n at 0.8 of it, scattered 40%", cap=0.8, scatter=0.4),
)
SCENARIOS = (
    Scenario(name="4 dims, 5 seeds", dims=(8, 16, 32, 64), seeds=(5, 5)),
    Scenario(name="6 dims", dims=(8, 16, 32, 64, 128, 256)),
    Scenario(name="Error falls in one step", step=True),
    Scenario(name="n* scattered 20% about the law", scatter=0.2),
    *CENSORED,
    Scenario(name="One seed in six stuck at error 1", stuck_seeds=1 / 6),
    Scenario(name="One trial in ten stuck at error 1", stuck_trials=0.1),
    Scenario(name="The same with 5 seeds", stuck_trials=0.1, seeds=(5, 5)),
    Scenario(name="4 to 16 seeds, a fifth of trials lost", seeds=(4, 16), lost_trials=0.2),
    Scenario(name="d = 8, 12, 16, 24, 32", dims=(8, 12, 16, 24, 32)),
    Scenario(name="d = 5, 7, 30, 100, 110", dims=(5, 7, 30, 100, 110)),
    Scenario(name="3 dims", dims=(8, 16, 32)),
    Scenario(name="4 dims, scattered 20%", dims=(8, 16, 32, 64), scatter=0.2),
    Scenario(name="Seeds correlated 0.7 across d", shared=0.7),
    Scenario(name="The mean, 8 seeds", statistic="mean", seeds=(8, 8)),
    Scenario(name="Only the cells that the search asks for", searched=True),
)
PAIRED = (
    Scenario(name="Independent arms"),
    Scenario(name="Seeds correlated 0.7 across arms", shared=0.7),
    Scenario(name="n* scattered 20% about the law", scatter=0.2),
)
WIDE = Scenario(name="d = 8 to 4096", dims=tuple(2**k for k in range(3, 13)))
NARROW = Scenario(name="d = 8 to 64", dims=(8, 16, 32, 64))
LAWS: dict[str, Callable[[int], float]] = {
    "constant": lambda d: 60.0,
    "log² d": lambda d: 4 * math.log2(d) ** 2,
    "d": power_law(1.0),
}


@dataclass(frozen=True, kw_only=True)
class Score:
    coverage: float
    """The share of all studies whose interval holds the truth. One with no estimate is a miss."""
    width: float
    """The median width of the interval over 3.92 standard deviations of the estimate."""
    bias: float

    @classmethod
    def of(cls, studies: Sequence[tuple[Estimate | None, float]]) -> "Score":
        rows = [(e.value, e.low, e.high, truth) for e, truth in studies if e]
        value, low, high, truth = np.array(rows, dtype=float).T
        return cls(
            coverage=float(np.sum((low <= truth) & (truth <= high)) / len(studies)),
            width=float(np.median(high - low) / (3.92 * np.std(value - truth))),
            bias=float(np.mean(value - truth)),
        )

    @property
    def calibrated(self) -> bool:
        return self.coverage >= LEAST_COVERAGE and self.width <= MOST_WIDTH


@dataclass(frozen=True, kw_only=True)
class Calibration:
    exponent: Score
    n_star_coverage: float
    censored: float
    """The share of studies with a censored n*."""
    bias_when_dropped: float
    """Of least squares on the points that are not censored."""
    poor_fit: float


def calibrate(scenario: Scenario, studies: int, seed: int = 0) -> Calibration:
    rng = _generator(scenario, seed)
    exponents, covered, censored, dropped, poor = [], [], [], [], []
    truths = rng.uniform(0.2, 1.4, studies).tolist()
    found = _single_arms(scenario, [power_law(truth) for truth in truths], rng)
    for truth, (arm, n_stars) in zip(truths, found, strict=True):
        exponents.append((arm.exponent, truth))
        for threshold, n_star in zip(arm.thresholds, n_stars, strict=True):
            if not threshold.censored:
                covered.append((threshold.low or 0) <= n_star <= (threshold.high or math.inf))
        kept = np.log([(t.d, t.n) for t in arm.thresholds if not t.censored])
        censored.append(len(kept) < len(arm.thresholds))
        dropped += [np.polyfit(*kept.T, 1)[0] - truth] if len(kept) > 1 else []
        poor.append(any(warning.code == "poor_fit" for warning in arm.warnings))
    return Calibration(
        exponent=Score.of(exponents),
        n_star_coverage=float(np.mean(covered)),
        censored=float(np.mean(censored)),
        bias_when_dropped=float(np.mean(dropped)),
        poor_fit=float(np.mean(poor)),
    )


def calibrate_pairs(scenario: Scenario, studies: int, seed: int = 0) -> tuple[Score, float]:
    """The score of the difference of two exponents, and the coverage of the gains."""
    rng = _generator(scenario, seed)
    differences, covered = [], []
    for _ in range(studies):
        slopes = {"a": rng.uniform(0.2, 1.4), "b": rng.uniform(0.2, 1.4)}
        results, n_stars = _study(scenario, {arm: power_law(a) for arm, a in slopes.items()}, rng)
        (comparison,) = results.comparisons
        first, second = comparison.arms
        differences.append((comparison.difference, slopes[first] - slopes[second]))
        for gain in comparison.gains:
            place = scenario.dims.index(gain.d)
            truth = n_stars[first][place] / n_stars[second][place]
            covered.append((gain.low or 0) <= truth <= (gain.high or math.inf))
    return Score.of(differences), float(np.mean(covered))


def verdicts(scenario: Scenario, law: str, studies: int, seed: int = 0) -> Counter[str]:
    """How often each law is named."""
    rng = _generator(scenario, seed)
    return Counter(arm.law for arm, _ in _single_arms(scenario, [LAWS[law]] * studies, rng))


def _generator(scenario: Scenario, seed: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(scenario.name.encode())])


def _study(
    scenario: Scenario, laws: dict[str, Callable[[int], float]], rng: np.random.Generator
) -> tuple[Results, dict[str, list[float]]]:
    table, n_stars = simulate(scenario, laws, rng)
    return analyse(table, target_error=TARGET, statistic=scenario.statistic), n_stars


def _single_arms(
    scenario: Scenario, laws: list[Callable[[int], float]], rng: np.random.Generator
) -> Iterator[tuple[ArmResults, list[float]]]:
    """Independent studies. Several go into one table for speed: no arm affects another."""
    for first in range(0, len(laws), 8):
        named = {str(first + k): law for k, law in enumerate(laws[first : first + 8])}
        drawn = [simulate(scenario, {name: law}, rng) for name, law in named.items()]
        table = pd.concat([table for table, _ in drawn])
        results = analyse(table, target_error=TARGET, statistic=scenario.statistic)
        for name, (_, n_stars) in zip(named, drawn, strict=True):
            yield results.arms[name], n_stars[name]


def _row(*cells: str | float) -> None:
    texts = (cell if isinstance(cell, str) else f"{cell:.3f}" for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def _header(*names: str) -> None:
    print()
    _row(*names)
    print("|---" * len(names) + "|")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=400, help="studies in each row")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    studies, seed = options.studies, options.seed

    _header("Scenario", "Coverage", "Width", "Bias", "Coverage of n\\*", "`poor_fit`")
    found = {}
    for scenario in SCENARIOS:
        found[scenario] = own = calibrate(scenario, studies, seed)
        score = own.exponent
        exponent = (score.coverage, f"{score.width:.2f}", f"{score.bias:+.3f}")
        _row(scenario.name.replace("*", "\\*"), *exponent, own.n_star_coverage, own.poor_fit)
    passed = all(own.exponent.calibrated for own in found.values())

    _header("Scenario", "Studies with a bound", "Bias", "Bias with bounds dropped")
    for scenario in CENSORED:
        own = found[scenario]
        biases = (f"{own.exponent.bias:+.3f}", f"{own.bias_when_dropped:+.3f}")
        _row(scenario.name.replace("*", "\\*"), own.censored, *biases)
        passed &= abs(own.exponent.bias) < MOST_BIAS

    _header("Two arms", "Coverage of the difference", "Width", "Coverage of gains")
    for scenario in PAIRED:
        score, gains = calibrate_pairs(scenario, studies, seed)
        _row(scenario.name.replace("*", "\\*"), score.coverage, f"{score.width:.2f}", gains)
        passed &= score.calibrated

    names = ("constant", "polylog", "power", "undecided")
    _header("True law", "Range", *(f"`{name}`" for name in names))
    power = {}
    for scenario in (WIDE, NARROW):
        for law in LAWS:
            counts = verdicts(scenario, law, studies, seed)
            _row(law, scenario.name, *(counts[name] / studies for name in names))
            power[scenario, law] = counts["power"] / studies
    passed &= power[WIDE, "log² d"] < 0.1 and power[WIDE, "d"] > 0.9

    print(
        f"\n{studies} studies a row.", "All targets are met." if passed else "A TARGET IS MISSED."
    )
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
