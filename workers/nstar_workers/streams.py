"""Random streams. Each depends on what it is for, and never on what was drawn before it."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """The values enter the seeds of stored trials: add new ones, and never renumber."""

    TARGET = 0
    TRAIN = 1
    NOISE = 2
    TEST = 3
    INIT = 4
    ORDER = 5
    VALIDATION = 6
    FIT = 7


def stream(root_seed: int, purpose: Purpose, *place: int) -> np.random.Generator:
    """The generator for one purpose at one place, such as ``(d, seed)``."""
    seeds = np.random.SeedSequence(root_seed, spawn_key=(int(purpose), *place))
    return np.random.Generator(np.random.SFC64(seeds))
