"""``python -m nstar.plugins REPLY SOURCE...``: the other end of ``load_apart``."""

import os
import sys
from pathlib import Path

from nstar.plugins.faults import PluginError
from nstar.plugins.loading import Loaded, load
from nstar.plugins.manifest import PluginManifest


def main(reply: str, *names: str) -> None:
    del sys.argv[1:]  # a plug-in that is also a script may read them
    try:
        loaded = load(list(names))
    except PluginError as error:
        loaded = Loaded(manifest=PluginManifest(fault=str(error)))
    Path(reply).write_text(loaded.model_dump_json(), encoding="utf-8")
    os._exit(0)  # without waiting for threads that a plug-in may have started


if __name__ == "__main__":
    main(*sys.argv[1:])
