"""The ``nstar theory`` commands for Wang and Wu's networks."""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import typer

from nstar_papers.display import AsJson, show, text

if TYPE_CHECKING:
    from nstar_papers.wang_wu.checks import Check

app = typer.Typer()

Dimension = Annotated[int, typer.Option("--d", min=1, max=2**24, help="The input dimension.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Of the random weights and inputs.")]
Noise = Annotated[float, typer.Option(help="The label noise, relative to the target.")]
Kind = Literal["cnn", "lcn"]


@app.command()
def parameters(d: Dimension = 16, as_json: AsJson = False) -> None:
    """Count the parameters of the CNN and the LCN of Theorems 5.2 and 5.5."""
    from nstar_papers.wang_wu.architectures import theorem_architecture

    counts = {kind: theorem_architecture(kind, d).parameter_count for kind in get_args(Kind)}
    _show({"d": d, **counts}, as_json, note="Parameters, by eq. (49) and (58).")


@app.command()
def constructions(d: Dimension = 16, seed: Seed = 0, as_json: AsJson = False) -> None:
    """Check the explicit nets of Theorem 3.1 and Lemmas 4.2, 4.4, G.7 and H.5."""
    from nstar_papers.wang_wu.checks import check_constructions

    _show_checks(check_constructions(d, seed=seed), as_json)


@app.command()
def limits(d: Dimension = 16, seed: Seed = 0, as_json: AsJson = False) -> None:
    """Check that far inputs cannot interact without depth and downsampling."""
    from nstar_papers.wang_wu.checks import check_limits

    _show_checks(check_limits(d, seed=seed), as_json)


@app.command()
def equivariance(d: Dimension = 16, seed: Seed = 0, as_json: AsJson = False) -> None:
    """Check the symmetries of training in Lemmas 5.3 and 5.6, and where they must fail."""
    from nstar_papers.wang_wu.equivariance import check_equivariance

    _show_checks(check_equivariance(d, seed=seed), as_json)


@app.command()
def packing(d: Dimension = 16, seed: Seed = 0, as_json: AsJson = False) -> None:
    """Check how far swaps and rotations of the inputs move the separation target."""
    from nstar_papers.wang_wu.checks import check_packing

    _show_checks(check_packing(d, seed=seed), as_json)


@app.command()
def fano(
    d: Dimension = 1024,
    noise: Noise = 0.1,
    target_error: Annotated[float, typer.Option(help="Relative to the target's variance.")] = 0.1,
    as_json: AsJson = False,
) -> None:
    """Give Fano's lower bound on an LCN's samples for the separation task."""
    from nstar_papers.wang_wu.packing import lcn_lower_bound

    bound = lcn_lower_bound(d, noise=noise, target_error=target_error)
    _show(
        {"d": d, "noise": noise, "target_error": target_error, **asdict(bound)},
        as_json,
        note="An LCN needs at least n samples (Theorem 5.4, for the unclipped target).",
    )


@app.command()
def risk(
    kind: Annotated[Kind, typer.Option(help="Of the net in Theorem 5.2 or 5.5.")] = "cnn",
    d: Dimension = 16,
    n: Annotated[int, typer.Option("--n", min=2, max=2**31 - 1, help="Training samples.")] = 1000,
    noise: Noise = 0.1,
    norm: Annotated[
        float | None, typer.Option(help="A trial's operator_norm. Without it, a net is trained.")
    ] = None,
    radius: Annotated[float, typer.Option(help="Of the balls in the covering.")] = 0.1,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Give the shapes of the covering number and the excess risk, from a trained net's norm."""
    from nstar_papers.wang_wu.architectures import theorem_architecture
    from nstar_papers.wang_wu.bounds import excess_risk_shape, log_covering_number

    net = theorem_architecture(kind, d)
    facts: dict[str, Any] = {"kind": kind, "d": d, "n": n, "parameters": net.parameter_count}
    note = "Shapes, not bounds: unknown constants are set to 1, and inputs have length sqrt(d)."
    if norm is None:
        from nstar.spec.networks import POOLING_PRIOR
        from nstar_papers.wang_wu.checks import theorem_trial

        trial = theorem_trial(kind, d, n=n, noise=noise, seed=seed)
        norm, facts["test_error"] = trial.extras["operator_norm"], trial.test_error
        note += f"\nThe net was trained here. {POOLING_PRIOR}"
    length = math.sqrt(d)
    shape = excess_risk_shape(net, norm=norm, input_norms=length, n=n, noise=noise)
    facts |= {
        "norm": norm,
        "log_covering_shape": log_covering_number(
            net, norm=norm, input_norms=length, radius=radius
        ),
        "excess_risk_shape": shape.total,
        **{f"{name}_term": value for name, value in asdict(shape).items()},
    }
    _show(facts, as_json, note=note)


def _show(facts: dict[str, Any], as_json: bool, *, note: str) -> None:
    show({**facts, "note": note}, as_json, rows=facts.items(), note=note)


def _show_checks(checks: "list[Check]", as_json: bool) -> None:
    document = {"checks": [{**asdict(check), "holds": check.holds} for check in checks]}
    rows = [(c.source, c.claim, c.measured, _range(c), "yes" if c.holds else "NO") for c in checks]
    show(document, as_json, header=("source", "claim", "measured", "expected", "holds"), rows=rows)
    if not all(check.holds for check in checks):
        raise typer.Exit(1)


def _range(check: "Check") -> str:
    low, high = text(check.low), text(check.high)
    if check.low is None or check.high is None:
        return f"under {high}" if check.low is None else f"over {low}"
    return low if low == high else f"{low} to {high}"
