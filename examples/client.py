"""The Python client, against a running `nstar serve`: does a wider CNN need more samples?"""

import nstar

spec = {
    "name": "channels",
    "task": {"kind": "separation", "noise": 0.1},
    "dims": [8, 16, 32],
    "seeds": 8,
    "arms": {
        f"{channels} channels": {
            "model": {
                "kind": "cnn",
                "channels": {"first": 2, "middle": channels, "last": 4},
                "activations": {"first": "square", "middle": "identity", "last": "square"},
                "init": "pooling",  # a prior in favour of this target
            },
            "training": {"lr": 0.01, "steps": 2000, "restarts": 4},
        }
        for channels in (2, 4)
    },
}

with nstar.Client() as client:
    print(f"About {client.plan(spec).trials.to_run} trials to run.")
    status = client.wait(client.submit(spec).id)
    results = client.results(status.id)

print(results.thresholds_frame())
print(results.exponents_frame())
results.plot().savefig("channels.pdf")
print(f"The plot is channels.pdf, and the report is at {status.links.report}")
