"""The order of turns, played out on a made-up clock, and the forecasts and words that follow it."""

from collections import Counter
from itertools import count, groupby

import pytest

from nstar_services.dispatcher.assignments import Assignment
from nstar_services.dispatcher.forecast import Work, ends
from nstar_services.dispatcher.turns import Turns
from nstar_services.dispatcher.waits import MOST_TOLD, behind
from nstar_services.store.updates import Header

NUMBERS = count()


class Sweep:
    """What turns read of one. It has so many seconds of work, in jobs of equal length."""

    def __init__(self, id, owner="ada", priority=0, *, work=10**6, job=1, gpus=0.0):
        self.id, self.job, self.gpus, self.pending = id, job, gpus, Counter({gpus: work})
        self.header = Header(id, next(NUMBERS), 0, "queued", priority, owner, priority > 100)


def play(turns, sweeps, seconds, gpus=0.0):
    """Whom one worker serves in each second."""
    served = []
    while len(served) < seconds and (wanting := [s for s in sweeps if s.pending[gpus] > 0]):
        turns.seat(s for s in sweeps if +s.pending)
        sweep = turns.order(wanting, gpus)[0]
        turns.begin(task := Assignment(sweep, None, None, seconds=1), gpus)
        turns.charge(task, sweep.job, final=True)
        sweep.pending[gpus] -= sweep.job
        served += [sweep] * sweep.job
    return served


def shares(served):
    return Counter(sweep.header.owner for sweep in served)


@pytest.mark.parametrize("priority", [0, 100])
def test_seven_sweeps_even_at_the_cap_cost_another_person_one_turn(priority):
    seven = [Sweep(f"a{i}", priority=priority) for i in range(7)]
    served = play(Turns(), [*seven, Sweep("b", "bo", -5)], 56)
    assert [sweep.id for sweep, _ in groupby(served)] == [i for s in seven for i in (s.id, "b")]
    assert shares(served) == {"ada": 28, "bo": 28}


def test_one_users_sweeps_go_by_priority_and_then_in_turns_oldest_first():
    priorities = {"low": -1, "old": 0, "new": 0, "high": 5, "higher": 101, "highest": 10**9}
    sweeps = [Sweep(id, "operator", p, work=8) for id, p in priorities.items()]
    order = [sweep.id for sweep, _ in groupby(play(Turns(), sweeps, 100))]
    assert order == ["highest", "higher", "high", "old", "new", "old", "new", "low"]


@pytest.mark.parametrize("owner", ["ada", "bo"])
def test_a_small_sweep_goes_first_and_keeps_its_place_while_it_waits_for_its_own_job(owner):
    turns, large = Turns(), [Sweep(f"a{i}") for i in range(4)]
    play(turns, large, 16)
    sweeps = [*large, small := Sweep("small", owner, work=5)]
    assert play(turns, sweeps, 2) == [small] * 2
    for _ in range(17):  # another worker begins a new round
        turns.begin(Assignment(turns.order(large, 0.0)[0], None, None, seconds=1), 0.0)
    assert play(turns, sweeps, 3) == [small] * 3


def test_what_the_operator_puts_first_goes_first_and_leaves_no_debt():
    sweeps = [Sweep("a"), Sweep("b", "bo"), Sweep("urgent", "bo", 101, work=40)]
    served = play(Turns(), sweeps, 84)
    assert set(served[:40]) == {sweeps[2]}
    assert shares(served[40:44]) == {"ada": 4}  # bo has had that round's turn
    assert shares(served[44:]) == {"ada": 20, "bo": 20}


def test_long_jobs_and_new_sweeps_gain_nothing():
    assert shares(play(Turns(), [Sweep("a", job=20), Sweep("b", "bo")], 400))["bo"] == 200
    stream = [Sweep(f"a{i}", priority=100, work=1) for i in range(200)]
    assert shares(play(Turns(), [*stream, Sweep("b", "bo")], 80))["bo"] == 40


def test_having_had_the_workers_alone_is_neither_debt_nor_credit():
    turns, alone = Turns(), Sweep("a", job=3600)
    play(turns, [alone], 1)
    alone.job = 1
    assert shares(play(turns, [alone, Sweep("b", "bo")], 16)) == {"ada": 8, "bo": 8}


def test_the_use_of_gpus_costs_no_turns_on_cpus():
    turns = Turns()
    sweeps = [Sweep("gpu", job=20, gpus=1.0), Sweep("a"), Sweep("b", "bo")]
    served = [play(turns, sweeps, 1, gpus=1.0) and play(turns, sweeps, 1)[0] for _ in range(16)]
    assert shares(served) == {"ada": 8, "bo": 8}


def test_people_who_divide_gpus_differently_have_them_by_turns():
    turns, served = Turns(), []
    sweeps = [Sweep("a", priority=100, job=20, gpus=1.0), Sweep("b", "bo", gpus=0.5)]
    while len(served) < 240:
        served += play(turns, sweeps, 1, gpus=turns.call_on_gpus(sweeps)[0].gpus)
    assert [(s.id, len(list(run))) for s, run in groupby(served)] == [("a", 60), ("b", 60)] * 2


def test_forecasts_agree_with_the_turns_to_within_a_few():
    sweeps = [
        Sweep("a1", work=400),
        Sweep("a2", work=1200),
        Sweep("a3", priority=3, work=600),
        Sweep("b", "bo", work=1000),
        Sweep("c", "cy", 100, work=200),
        Sweep("urgent", "cy", 101, work=300),
    ]
    works = [Work(s.header, s.pending[0.0], 1000) for s in sweeps]
    ended = {sweep.id: second for second, sweep in enumerate(play(Turns(), sweeps, 10**4), 1)}
    assert ends(works, 1) == pytest.approx(ended, abs=12)
    assert ends(works, 4)["a2"] == 3700 / 4
    assert ends([works[0]._replace(width=2)], 16) == {"a1": 200}


def test_a_waiting_sweep_is_told_whose_sweeps_are_ahead_and_why():
    low, busy, same = Sweep("low", priority=-1), Sweep("busy"), Sweep("same")
    bo, urgent = Sweep("b", "bo"), Sweep("urgent", "cy", 101)
    words = behind([low, same, bo], {busy}, Turns(), 0.0)
    assert words[same] == "behind ada's sweep busy (sweeps take turns)"
    assert words[bo] == "behind ada's sweep busy (people take turns)"
    assert words[low] == (
        "behind ada's sweeps busy, same (higher priority) and bo's sweep b (people take turns)"
    )
    words = behind([bo, urgent], {busy}, Turns(), 0.0)
    assert words[urgent] == "behind ada's sweep busy (a job under way)"
    assert words[bo].endswith("and cy's sweep urgent (put first by the operator)")


def test_the_end_of_one_sweep_changes_the_words_of_few():
    flood = [Sweep(f"s{i}", "operator") for i in range(500)]
    before, after = (behind(flood[i + 1 :], {flood[i]}, Turns(), 0.0) for i in (0, 1))
    assert before[flood[5]] == "behind sweep s0 and 4 more (sweeps take turns)"
    assert sum(before[sweep] != after[sweep] for sweep in flood[2:]) <= MOST_TOLD
