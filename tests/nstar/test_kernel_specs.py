"""What a spec of kernels accepts, refuses, discloses and predicts."""

from pathlib import Path

import pytest

from nstar import SpecError, SweepSpec
from nstar.settings import Settings
from nstar.spec.admission import admit

EXAMPLES = Path(__file__).parents[2] / "examples"


def spec(model, d, *, task="{kind: local}", samples="[8]", training="{}"):
    arms = f"{{a: {{model: {model}, training: {training}}}}}"
    return SweepSpec.parse(
        f"{{name: n, task: {task}, dims: [{d}], samples: {samples}, arms: {arms}}}"
    )


@pytest.mark.parametrize(
    ("model", "d", "message"),
    [
        (
            "{kind: kernel, group: {kind: symmetric}}",
            40,
            r"model.group: symmetric at d=40 .* 8.2e47 members.* use a subgroup",
        ),
        ("{kind: kernel, group: {kind: symmetric}}", 2**30, "too large to average over"),
        (
            "{kind: kernel, kappa: {kind: ntk}, group: {kind: symmetric}}",
            9,
            "362,880 members.* The `exp` kappa needs far fewer",
        ),
        (
            "{kind: kernel, kappa: {kind: ntk}, group: {kind: block}}",
            64,
            "4.3e9 members.* The `exp` kappa needs far fewer",
        ),
        ("{kind: kernel, group: {kind: block, length: 4096}}", 8192, "model.group.* too large"),
        ("{kind: kernel, group: {kind: cyclic}}", 2**30, "larger `step`"),
        (
            "{kind: kernel, group: {kind: deformation}}",
            9,
            "pairs of members.* Lower d or `epsilon`",
        ),
        ("{kind: kernel, group: {kind: deformation}}", 2**30, "pairs of members"),
        (
            "{kind: kernel, group: {kind: cyclic, step: 5}}",
            8,
            "model.group.step: 5 does not divide",
        ),
        (
            "{kind: kernel, group: {kind: generated, permutations: [[1, 2, 3]]}}",
            3,
            "each of 0 to 2 once",
        ),
        ("{kind: kernel, kappa: {kind: exp, depth: 2}}", 8, "model.kappa.depth"),
        ("{kind: conv_kernel, patch: 9}", 8, "model.patch: 9 is longer"),
        ("{kind: conv_kernel, patch: 3, stride: 3}", 8, "model.stride"),
        ("{kind: conv_kernel, patch: 1, centred: true}", 8, "model.centred"),
        (
            "{kind: conv_kernel, patch: 3, pooling: {kind: box, width: 9}}",
            8,
            "model.pooling: spans 9",
        ),
        ("{kind: conv_kernel, patch: 3, pooling: {kind: filter, taps: [0]}}", 8, "weight above 0"),
        ("{kind: conv_kernel, patch: 3, second_layer: {patch: 9}}", 8, "model.second_layer.patch"),
        (
            "{kind: image_kernel}",
            64,
            r"model.layers\[1\].pooling: 5 leaves nothing of a map of 3 by 3",
        ),
        ("{kind: image_kernel}", 65, "model.shape"),
        ("{kind: image_kernel, layers: [{patch: 2}]}", 64, "must be odd"),
    ],
)
def test_an_impossible_kernel_is_refused_with_a_way_out(model, d, message):
    with pytest.raises(SpecError, match=message):
        spec(model, d)


@pytest.mark.parametrize(
    ("task", "d", "message"),
    [
        ("{kind: invariant, group: {kind: symmetric}}", 40, "task.group: symmetric at d=40"),
        ("{kind: invariant, target: rough}", 40, "task.threshold"),
        ("{kind: invariant, group: {kind: symmetric}, degree: 100}", 8, "task.degree: .* steps"),
        ("{kind: invariant, group: {kind: cyclic, step: 65536}, degree: 100}", 65536, "1e300"),
        ("{kind: invariant}", 1, "at least 2"),
        ("{kind: local}", 2, "at least 3"),
        ("{kind: interaction}", 8, "multiple of its patch"),
    ],
)
def test_an_impossible_task_is_refused(task, d, message):
    with pytest.raises(SpecError, match=message):
        spec("{kind: kernel}", d, task=task)


@pytest.mark.parametrize(("kind", "d"), [("symmetric", 13), ("block", 1024), ("cyclic", 8192)])
def test_groups_far_too_large_to_list_are_accepted_where_there_is_a_shortcut(kind, d):
    recipe = admit(spec(f"{{kind: kernel, group: {{kind: {kind}}}}}", d), Settings()).spec.recipe(
        "a", d
    )
    assert recipe.model.method(d) != "members"


def test_a_ridge_beyond_float32_is_refused():
    with pytest.raises(SpecError, match=r"training\.ridge: must be at most"):
        spec("{kind: kernel}", 8, training="{ridge: 1e39}")


def test_a_gram_matrix_past_the_memory_limit_is_refused_and_a_search_stops_short_of_it():
    with pytest.raises(SpecError, match=r"n=100000 needs about 11\d\.\d GiB .* smaller d, n"):
        admit(spec("{kind: kernel}", 8, samples="[100000]"), Settings())
    admitted = admit(spec("{kind: kernel}", 8, samples="{max: 100000}"), Settings())
    assert 20_000 < admitted.spec.samples_of("a", 8).max < 30_000
    assert "memory" in admitted.notices[0]


@pytest.mark.parametrize(
    ("ridge", "labels"), [("oracle", 1), ("loo", 0), ("1e-3", 0), ("{power: -1}", 0)]
)
def test_only_the_oracle_is_disclosed(ridge, labels):
    training = spec("{kind: kernel}", 8, training=f"{{ridge: {ridge}}}").recipe("a", 8).training
    assert len(training.disclosures()) == labels


@pytest.mark.parametrize(
    ("example", "exponents"),
    [("locality", [0, 1, 2]), ("two-layers", [2, 1, 0, 0]), ("invariance", [3, 2])],
)
def test_the_examples_carry_their_predicted_exponents(example, exponents):
    sweep = SweepSpec.load(EXAMPLES / f"{example}.yaml")
    assert [arm.model.theory_exponent(sweep.task) for arm in sweep.arms.values()] == exponents


def test_a_gain_is_predicted_only_over_the_same_kernel_without_its_group():
    sweep = SweepSpec.load(EXAMPLES / "symmetric.yaml")
    plain, invariant = (sweep.recipe(arm, 6) for arm in sweep.arms)
    assert invariant.model.theory_gains(6, plain.task, plain.model) == {"|G|": 720, "R_4": 22.75}
    assert plain.model.theory_gains(6, plain.task, invariant.model) == {}
    other = spec("{kind: kernel, kappa: {kind: ntk}}", 6).recipe("a", 6).model
    assert invariant.model.theory_gains(6, plain.task, other) == {}
