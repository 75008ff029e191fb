import os
import shutil

# Triton decides on import whether it interprets, and torch's optimisers import it.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
