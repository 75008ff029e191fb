"""The ``nstar theory`` commands for kernels."""

import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from nstar.errors import InputError
from nstar_papers.bietti.commands import app
from tests.support.kernels import REFERENCE, gram, model, numbers


def printed(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def reply(*arguments):
    return json.loads(printed(*arguments, "--json"))


def test_harmonics_are_counted_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "nstar_cli", "theory", "harmonics"]
    options = ["--group", "{kind: block, length: 3}", "--max-degree", "12", "--json"]
    done = subprocess.run([*command, *options], capture_output=True, text=True, check=True)
    assert (
        json.loads(done.stdout)["invariant"] == REFERENCE["groups"]["values"]["block_s3_r2"]["Nbar"]
    )
    assert "torch" not in done.stderr


def test_tables_end_with_what_they_mean():
    assert "|G| = 720, and gamma = 1/|G| + O(k^-1)" in printed("harmonics", "--group", "symmetric")
    assert "at most" in printed("spectrum", "--group", "deformation")
    assert "shapes, not bounds" in printed("rate")


def test_the_spectrum_takes_a_kappa_as_a_spec_does():
    found = reply("spectrum", "--d", "4", "--kappa", "{kind: ntk, depth: 1}", "--max-degree", "6")
    assert found["eigenvalues"] == pytest.approx(numbers(REFERENCE["mu"]["values"]["ntk_1"]["4"]))
    assert found["invariant_degrees_of_freedom"] < found["degrees_of_freedom"]


def test_the_degrees_of_freedom_of_a_set_are_bounded_from_above():
    members = {"kind": "deformation", "distance": "linear"}
    found = reply("spectrum", "--d", "4", "--group", json.dumps(members), "--penalty", "1e-3")
    x = np.random.default_rng(0).standard_normal((300, 4))
    spectrum = np.linalg.eigvalsh(gram(model("kernel", group=members), x)) / 300
    measured = np.sum(spectrum / (spectrum + 1e-3))
    assert measured < found["invariant_degrees_of_freedom"] < found["degrees_of_freedom"]


def test_rates_default_to_the_capacity_of_the_laplace_kernel():
    (found,) = reply("rate", "--n", "1e6")["rates"]
    assert found["bound"] == pytest.approx(
        REFERENCE["rate"]["values"]["cyclic_d6"]["1000000"]["bound"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["harmonics", "--group", "cylic"], "unknown kind 'cylic'"),
        (["harmonics", "--group", "{kind: block"], "--group"),
        (["harmonics", "--d", "100000"], "at most 1024"),
        (["spectrum", "--penalty", "0"], "penalty"),
        (["spectrum", "--d", "12", "--group", "deformation"], "too large"),
        (["rate", "--n", "nan"], "finite"),
    ],
)
def test_bad_options_are_refused_by_name(arguments, message):
    with pytest.raises(InputError, match=message):
        printed(*arguments)
