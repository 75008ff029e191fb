"""Whether other hosts may be using a folder."""

import os
import re
import socket
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import psutil

MARK = "shared-by-hosts"
"""It makes a folder and those in it shared, also for a host that has them on its own disk."""

_LOCAL = re.compile(
    "ext[234]|xfs|btrfs|zfs|f2fs|jfs|reiserfs|bcachefs|nilfs2|apfs|hfs|ufs|"
    "vfat|msdos|exfat|ntfs3?|fuseblk|ecryptfs|tmpfs|ramfs|rootfs|overlay|aufs|fuse.fuse-overlayfs"
)
"""Any other kind of file system counts as shared, which is slower but never wrong."""
_EXPORTS = Path("/var/lib/nfs/etab")


def is_shared(folder: Path) -> bool:
    """The folder need not exist."""
    real = Path(os.path.realpath(folder))
    return _on_network(real) or any(os.access(own / MARK, os.F_OK) for own in (real, real.parent))


@lru_cache(64)
def _on_network(folder: Path) -> bool:
    kinds: dict[Path, str] = {}
    with suppress(OSError):  # of two mounts on one folder, the later counts
        kinds = {Path(m.mountpoint): m.fstype for m in psutil.disk_partitions(all=True)}
    ancestors = (folder, *folder.parents)
    kind = next((kinds[path] for path in ancestors if path in kinds), None)
    return bool(kind and not _LOCAL.fullmatch(kind)) or not _exported().isdisjoint(ancestors)


def _exported() -> set[Path]:
    """What this host serves over NFS, as the head of a small cluster does."""
    with suppress(OSError):
        return {Path(line.partition("\t")[0]) for line in _EXPORTS.read_text().splitlines()}
    return set()


def host() -> str:
    """This host's name, fit for a file's."""
    return re.sub(r"[^\w-]", "_", socket.gethostname())[:100]
