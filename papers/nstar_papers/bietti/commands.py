"""The ``nstar theory`` commands for Bietti's kernels."""

from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from nstar.errors import InputError
from nstar_papers.display import AsJson, show, text

if TYPE_CHECKING:
    from nstar.spec.fields import Section

R = TypeVar("R", bound="Section")

app = typer.Typer()

Dimension = Annotated[int, typer.Option("--d", help="The input dimension.")]
MaxDegree = Annotated[int, typer.Option(help="The highest degree to list.")]
GroupText = Annotated[
    str,
    typer.Option("--group", help="A kind, or a mapping as in a spec: '{kind: block, length: 2}'."),
]
KappaText = Annotated[
    str, typer.Option("--kappa", help="A kind, or a mapping as in a spec: '{kind: ntk, depth: 3}'.")
]
Sizes = Annotated[
    list[float] | None, typer.Option("--n", help="Training samples, as in 1e6. Repeatable.")
]


@app.command()
def harmonics(
    d: Dimension = 6,
    group: GroupText = "cyclic",
    max_degree: MaxDegree = 10,
    as_json: AsJson = False,
) -> None:
    """Count the spherical harmonics that a group preserves, and the gain R_K to expect."""
    from nstar_papers.bietti import queries

    reply = queries.harmonics(
        _request(queries.HarmonicsRequest, d=d, group=group, max_degree=max_degree)
    )
    columns = {
        "degree": range(max_degree + 1),
        **reply.model_dump(include={"total", "invariant", "gamma"}),
        "R_K": reply.ratio,
    }
    note = f"|G| = {text(reply.size) if reply.size else 'over 1e300'}"
    note += f", and gamma = 1/|G| + O(k^-{reply.decay})." if reply.decay else "."
    _show(reply.model_dump(), as_json, columns, note)


@app.command()
def spectrum(
    d: Dimension = 6,
    kappa: KappaText = "exp",
    group: GroupText = "cyclic",
    max_degree: MaxDegree = 20,
    penalty: Annotated[float, typer.Option(help="lambda, which is the ridge over n.")] = 1e-3,
    as_json: AsJson = False,
) -> None:
    """List a kernel's eigenvalues, and its degrees of freedom with and without a group."""
    from nstar_papers.bietti import queries

    fields = {"kappa": kappa, "group": group, "max_degree": max_degree, "penalty": penalty}
    reply = queries.spectrum(_request(queries.SpectrumRequest, d=d, **fields))
    columns = {
        "degree": range(max_degree + 1),
        "eigenvalue": reply.eigenvalues,
        **reply.model_dump(include={"total", "invariant"}),
    }
    bound = "" if reply.is_group else "at most "
    note = (
        f"Degrees of freedom at lambda = {penalty:g}: {text(reply.degrees_of_freedom)} plain, "
        f"{bound}{text(reply.invariant_degrees_of_freedom)} averaged.\n"
        f"These degrees hold {reply.trace_share:.2%} of the plain kernel's trace."
    )
    _show(reply.model_dump(), as_json, columns, note)


@app.command()
def rate(
    d: Dimension = 6,
    group: GroupText = "cyclic",
    n: Sizes = None,
    capacity: Annotated[
        float | None,
        typer.Option(help="alpha. Unset: d / (d - 1), as for the Laplace kernel and the NTK."),
    ] = None,
    source: Annotated[float, typer.Option(help="r. At 0.5 the target is in the RKHS.")] = 0.5,
    as_json: AsJson = False,
) -> None:
    """Give the shape of the risk of an averaged kernel, and its gain in samples, as n grows."""
    from nstar_papers.bietti import queries

    fields = {"group": group, "n": n or [1e3, 1e6, 1e9], "capacity": capacity, "source": source}
    reply = queries.rate(_request(queries.RateRequest, d=d, **fields))
    rows = [each.model_dump() for each in reply.rates]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    note = f"The risk falls like n^-{reply.exponent:.3f}. {reply.note}"
    _show(reply.model_dump(), as_json, columns, note)


def _request(kind: type[R], **fields: Any) -> R:
    from nstar.spec.errors import validated

    for name in fields.keys() & {"group", "kappa"}:
        fields[name] = _section(name, fields[name])
    return validated(kind, fields, {})


def _section(name: str, given: str) -> Any:
    from nstar.settings import load_settings
    from nstar.spec.reading import read_document

    if ":" not in given:
        return {"kind": given.strip()}
    try:
        return read_document(given, load_settings())
    except InputError as error:
        raise InputError(f"--{name}: {error}") from None


def _show(document: dict[str, Any], as_json: bool, columns: dict[str, Any], note: str) -> None:
    rows = zip(*columns.values(), strict=True)
    show(document, as_json, header=list(columns), rows=rows, note=note)
