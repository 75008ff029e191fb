"""The samples that a worker keeps between jobs."""

from cachetools import LRUCache

import nstar
from nstar_workers import datasets
from tests.support.plugins import spec_text


def test_kept_samples_are_read_only_serve_smaller_n_and_stay_within_the_budget(monkeypatch):
    cache = LRUCache(100_000, datasets._CACHE.getsizeof)
    monkeypatch.setattr(datasets, "_CACHE", cache)
    recipe = nstar.SweepSpec.parse(spec_text({"kind": "linear"})).recipe("a", 4)
    first = datasets.Dataset(recipe, 0).train(2000).x
    assert not first.flags.writeable
    assert len(datasets.Dataset(recipe, 1).train(10_000).x) == 10_000
    assert datasets.Dataset(recipe, 0).train(10).x.base is first.base
    for seed in (1, 2):
        datasets.Dataset(recipe, seed).train(2000)
    assert datasets.Dataset(recipe, 0).train(10).x.base is not first.base
    assert 80_000 < cache.currsize <= 100_000
