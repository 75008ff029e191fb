"""``python -m tests.support.triton_build NAME...``: the kernel's PTX and cubin for an H100.

No GPU is needed. The arguments are those of a real launch. It is a
program because a process that interprets kernels cannot also compile them.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from nstar_workers.engines.cohort import Pool
from nstar_workers.engines.triton import kernel
from nstar_workers.engines.triton.engine import LAUNCH_OPTIONS, TritonCohort
from tests.support.populations import STRIDED, case


class AbsentH100:
    """As much of a driver as Triton asks for before it launches."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def build(given):
    pool = Pool.of(given.data, torch.device("cpu"))
    cohort = TritonCohort(given.architecture, given.training, given.population, pool, root_seed=0)
    triton.runtime.driver.set_active(AbsentH100())
    compiled = kernel.train.warmup(grid=(1,), count=1, **cohort.arguments, **LAUNCH_OPTIONS)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "ptx": compiled.asm["ptx"],
        "shared_bytes": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage).group(1)),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage).group(1)),
    }


if __name__ == "__main__":
    for name in sys.argv[1:]:
        net, optimizer = name.split(":")
        print(json.dumps(build(case(STRIDED[net], optimizer=optimizer, batch_size=64))))
