"""Where the files that a spec names are looked for, and the folders that a name cannot leave."""

import os
import stat
from pathlib import Path
from typing import TYPE_CHECKING, Self

from nstar.data import folders
from nstar.errors import InputError

if TYPE_CHECKING:
    from nstar.settings import Settings


class OutsideError(InputError):
    """A name leads out of the folders that a spec may read."""


class Places:
    """Folders, in the order in which they are searched. Links are followed before any check."""

    def __init__(
        self, *searched: Path, anywhere: bool = False, guarded: Path | None = None
    ) -> None:
        """With ``anywhere``, a name may be any path. What is hidden in ``guarded`` is outside."""
        self._roots = list(dict.fromkeys(Path(os.path.realpath(root)) for root in searched))
        self._anywhere = anywhere
        self._guarded = guarded and Path(os.path.realpath(guarded))

    @classmethod
    def around(cls, spec: object, settings: "Settings", *last: Path) -> Self:
        """Those of a user who submits a spec, as a path or in another form, from this process.

        A spec's file may have come from anyone. One that the calling program has built may name
        whatever that program could open, unless a data folder is set.
        """
        here, is_file = Path.cwd(), isinstance(spec, str | os.PathLike)
        beside = [Path(spec).absolute().parent] if isinstance(spec, str | os.PathLike) else []
        # A Ray job's environment is the cluster's, and only its folder is the user's.
        chosen = [settings.data_dir] if settings.data_dir and not ray_job_folder() else []
        anywhere = not (is_file or isinstance(spec, bytes) or settings.data_dir)
        own = (*chosen, *beside)
        searched = (*own, here, *last, settings.data_folder)
        return cls(*searched, anywhere=anywhere, guarded=None if here in own else here)

    def look(self, name: str, *, allow_folder: bool = False) -> Path | None:
        """The real path of ``name``, if it is in any of the folders."""
        plain = name.replace("\\", "/")  # a spec written on Windows must mean the same file
        plain = os.path.expanduser(plain) if self._anywhere else plain  # noqa: PTH111
        outside = 0
        try:
            for root in self._roots:
                if self._allows(path := Path(os.path.realpath(root / plain))):
                    if self._is_there(path, name, allow_folder=allow_folder):
                        return path
                elif ".." in Path(plain).parts and not os.path.lexists(root / plain):
                    outside += 1
                else:
                    raise self._outside(name)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise unreadable(name, error) from None
        if outside == len(self._roots):
            raise self._outside(name)
        return None

    def find(self, name: str, sha256: str | None = None, *, allow_folder: bool = False) -> Path:
        """``sha256`` is what the spec says of the content, which its task checks."""
        if path := self.look(name, allow_folder=allow_folder):
            return path
        raise InputError(f"{self.absent(name)}. Put it there, or set NSTAR_DATA_DIR")

    def absent(self, name: str) -> str:
        return f"there is no {name!r} in {self._described()}"

    def _is_there(self, path: Path, name: str, *, allow_folder: bool) -> bool:
        def check_link(link: Path, member: str) -> None:
            if not self._allows(Path(os.path.realpath(link))):
                raise self._outside(f"{name}/{member}")

        try:
            mode = path.stat().st_mode
        except (FileNotFoundError, NotADirectoryError):
            return False
        if allow_folder and stat.S_ISDIR(mode):
            if not folders.members(path, check_link):
                raise InputError(f"the folder {name!r} has no files")
        elif not stat.S_ISREG(mode):
            raise InputError(f"{name!r} is not a regular file")
        return True

    def _allows(self, real: Path) -> bool:
        def holds(root: Path) -> bool:
            if not real.is_relative_to(root):
                return False
            hidden = any(part.startswith(".") for part in real.relative_to(root).parts)
            return not (hidden and root == self._guarded)

        return self._anywhere or any(map(holds, self._roots))

    def _outside(self, name: str) -> OutsideError:
        # With one folder, the words are the same whether or not the target exists, so a service's
        # refusal reveals nothing outside.
        return OutsideError(
            f"{name!r} leads out of {self._described('and')}. "
            "Copy the file there, or set NSTAR_DATA_DIR"
        )

    def _described(self, joint: str = "or") -> str:
        return "the data folder, " + f", {joint} ".join(map(str, self._roots))


def ray_job_folder() -> Path | None:
    """The current folder, if it is what `ray job submit --working-dir` sent."""
    here = Path.cwd()
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "working_dir_files" in here.parts
    return here if in_job else None


def unreadable(name: str, error: Exception) -> InputError:
    return InputError(f"cannot read {name!r}: {getattr(error, 'strerror', None) or error}")
