"""Names under which processes hold locks. On its own host, one tells whether it lives."""

import os
import secrets
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


@cache
def machine() -> str:
    """Equal in two processes only if they mean the same thing by a process id."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text()[:8])
        parts.append(str(Path("/proc/self/ns/pid").stat().st_ino))
    return "/".join(parts)


def new_holder() -> str:
    """A name to hold a lock under. On this machine, the lock is free once this process is dead."""
    return f"{machine()}:{os.getpid()}:{secrets.token_hex(4)}"


def known_dead(holder: str) -> bool:
    where, _, rest = holder.partition(":")
    if where != machine():
        return False
    try:
        return psutil.Process(int(rest.partition(":")[0])).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except (psutil.AccessDenied, ValueError):
        return False
