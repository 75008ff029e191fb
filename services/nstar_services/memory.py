"""Giving memory back, so that a service at rest is no larger for the sweeps that it has seen.

A sweep's table and figures are needed for seconds. Left alone, the allocators of C and Arrow keep
their room for good, once for each thread that has used it, and figures wait as cycles for a full
collection.
"""

import ctypes
import gc
import os
import sys
import threading
import time

import psutil

GROWTH_BYTES = 4 * 2**20
"""Less is not worth a collection."""
_TICK_SECONDS, _QUIET_SHARE, _LONGEST_WAIT_SECONDS = 0.5, 0.1, 60.0
_M_ARENA_MAX = -8


def keep_lean() -> None:
    """For one of nstar's own long-lived processes, at its start."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)  # Python's threads take turns anyway
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    threading.Thread(target=_watch, name="nstar memory", daemon=True).start()


def give_back() -> None:
    gc.collect()
    if arrow := getattr(sys.modules.get("pyarrow"), "default_memory_pool", None):
        arrow().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc's alone
        trim(0)


def _watch() -> None:
    """Once a burst of work is over, and now and then if it never is."""
    process = psutil.Process()
    least, tidied = process.memory_info().rss, time.monotonic()
    while True:
        used = time.process_time()
        time.sleep(_TICK_SECONDS)
        quiet = time.process_time() - used < _QUIET_SHARE * _TICK_SECONDS
        held = process.memory_info().rss
        if held < least + GROWTH_BYTES:
            least = min(least, held)
        elif quiet or time.monotonic() - tidied > _LONGEST_WAIT_SECONDS:
            give_back()
            tidied = time.monotonic()
            if quiet:  # or what is in use now would never be looked at again
                least = process.memory_info().rss
