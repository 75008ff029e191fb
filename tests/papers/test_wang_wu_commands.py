"""The ``nstar theory`` commands for networks."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from nstar.errors import InputError
from nstar_papers.wang_wu import checks
from nstar_papers.wang_wu.commands import app


def theory(*arguments):
    return subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "nstar_cli", "theory", *arguments],
        capture_output=True,
        text=True,
        check=False,
    )


def reply(*arguments):
    result = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == 0
    return json.loads(result.stdout)


@pytest.mark.parametrize("command", ["constructions", "limits", "equivariance", "packing"])
def test_checks_print_as_a_table_and_as_json(command):
    rows = reply(command, "--d", "8")["checks"]
    assert all(row["holds"] for row in rows)
    assert CliRunner().invoke(app, [command, "--d", "8"]).stdout.count("yes") == len(rows) > 1


def test_a_failed_check_is_shown_and_exits_with_1(monkeypatch):
    monkeypatch.setattr(checks, "EXACT", -1.0)
    result = CliRunner().invoke(app, ["limits"])
    assert (result.exit_code, result.stdout.count("NO")) == (1, 2)


def test_counts_and_fanos_bound():
    counts = reply("parameters", "--d", "16")
    assert (counts["cnn"], counts["lcn"]) == (64, 212)
    assert reply("fano", "--noise", "1")["n"] == pytest.approx(100 * reply("fano")["n"])


def test_the_risk_of_a_trained_net_is_labelled_a_shape_and_discloses_the_prior():
    trained = reply("risk", "--n", "300")
    assert trained["test_error"] < 0.1 < trained["excess_risk_shape"]
    assert "Shapes, not bounds" in trained["note"]
    assert "prior" in trained["note"]
    given = reply("risk", "--n", "300", "--norm", str(trained["norm"]))
    assert given["excess_risk_shape"] == trained["excess_risk_shape"]


@pytest.mark.parametrize("size", [("--d", "65536"), ("--n", "100000000")])
def test_a_net_too_large_to_train_here_is_refused(size):
    with pytest.raises(InputError, match="--norm"):
        reply("risk", *size)


@pytest.mark.parametrize("command", ["fano", "parameters"])
def test_a_command_that_builds_no_net_loads_no_torch(command):
    result = theory(command)
    assert result.returncode == 0
    assert "torch" not in {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_an_impossible_d_is_refused():
    result = theory("parameters", "--d", "24")
    assert result.returncode == 2
    assert "16 and 32" in result.stderr
    assert "Traceback" not in result.stderr
