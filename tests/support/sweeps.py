"""Small sweeps that really train."""

import json


def tiny_spec(*, steps=100, **changes):
    """A CNN at three d: 27 trials of a few milliseconds each, unless ``steps`` is raised."""
    model = {
        "kind": "cnn",
        "channels": {"first": 2, "middle": 2, "last": 4},
        "activations": {"first": "square", "middle": "identity", "last": "square"},
        "init": "pooling",
    }
    training = {"optimizer": "adam", "lr": 0.02, "steps": steps, "batch_size": 32, "restarts": 2}
    return {
        "name": "tiny",
        "task": {"kind": "separation", "noise": 0.1},
        "dims": [8, 16, 32],
        "samples": [8, 64, 512],
        "target_error": 0.5,
        "seeds": 3,
        "test_samples": 256,
        "arms": {"cnn": {"model": model, "training": training}},
        **changes,
    }


def write_spec(folder, spec, name="spec.json"):
    (folder / name).write_text(json.dumps(spec))
    return str(folder / name)
