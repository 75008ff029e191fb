"""``python -m nstar.plugins FOLDER``: the other end of ``describe_apart``."""

import os
import sys
from pathlib import Path

from nstar.plugins import reads
from nstar.plugins.faults import PluginError
from nstar.plugins.loading import BUNDLES, describe_here
from nstar.plugins.manifest import PluginManifest
from nstar.plugins.stacks import write_stacks_to

if __name__ == "__main__":
    folder = Path(sys.argv.pop())  # a plug-in that is also a script may read the arguments
    write_stacks_to(os.open(folder / "stacks", os.O_WRONLY | os.O_APPEND))
    try:
        with reads.watching() as opened:
            manifest = describe_here(BUNDLES.validate_json(sys.stdin.buffer.read()))
        paths = (opened.read - opened.written) | reads.helper_files()
        manifest = manifest.model_copy(update={"read": {p: reads.digest(p) for p in paths}})
    except PluginError as error:
        manifest = PluginManifest(fault=str(error))
    (folder / "reply.json").write_text(manifest.model_dump_json(), encoding="utf-8")
    os._exit(0)  # without waiting for threads that a plug-in may have started
