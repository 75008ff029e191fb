"""How many tumours does a small MLP need, as useless features are added to the 30 real ones?

python own_model.py
"""

import torch
from sklearn.datasets import load_breast_cancer

import nstar

load_breast_cancer(as_frame=True).frame.to_csv("tumours.csv", index=False)


@nstar.model("mlp")
def mlp(d: int, width: int = 16) -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(d, width), torch.nn.ReLU(), torch.nn.Linear(width, 1)
    )


training = {"lr": 0.01, "steps": 50, "weight_decay": 0.3, "restarts": 1}
sweep = nstar.run(
    {
        "name": "tumours",
        "task": {"kind": "table", "file": "tumours.csv", "target": "target"},
        "dims": [64, 128, 256, 512],
        "samples": {"min": 8, "max": 400},
        "target_error": 0.5,
        "seeds": 12,
        "arms": {"mlp": {"model": {"kind": "mlp"}, "training": training}},
    }
)
print(sweep.results.exponents_frame())
