"""A sweep's data files: found at submission, kept in the store, and fetched for its workers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

from nstar.data import files
from nstar.data.places import Places, ray_job_folder
from nstar.errors import ConflictError, InputError, NstarError, UnavailableError
from nstar.settings import Settings
from nstar.spec.admission import Admitted, file_of, tasks_of
from nstar.spec.recipe import Recipe
from nstar.status import OPERATOR
from nstar.uploads import upload_name
from nstar_services.executors.file_cache import FileCache
from nstar_services.executors.messages import WORKING_FOLDER, Need
from nstar_services.store import Store
from nstar_services.store.files import Bound


class Finder:
    """Settles what the names in one spec stand for. What it finds stays until it is closed."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        owner: str,
        *,
        own: Places | None = None,
        sent: Mapping[str, str] | None = None,
    ) -> None:
        """``own`` are the folders of a user on this machine. One elsewhere has ``sent`` contents,
        whose digests come by name, and is given nothing but the data folder of this machine."""
        self._store, self._settings, self._owner = store, settings, owner
        self._own, self._sent = own, sent or {}
        self._held = ExitStack()
        self.on_disk: dict[str, Path] = {}
        """By digest, what did not come from the store."""

    def __call__(self, name: str, sha256: str | None, *, allow_folder: bool) -> Path:
        if self._own and (path := self._own.look(name, allow_folder=allow_folder)):
            return self._from_disk(name, path)
        for digest in filter(None, [self._sent.get(name), sha256, self._uploaded(name)]):
            if content := self._store.content(digest, sender=self._owner):
                if content.folder and not allow_folder:
                    raise InputError(f"{name!r} is not a regular file")
                return self._fetched(name, digest)
            if name in self._sent:
                raise InputError(f"the service does not have your {name!r}; send it again")
        places = self._own or Places(self._settings.data_folder)
        if self._own:
            return places.find(name, allow_folder=allow_folder)
        if path := places.look(name, allow_folder=allow_folder):
            return self._from_disk(name, path)
        raise InputError(
            f"{places.absent(name)}, or among your uploads. `nstar submit` sends a file that lies "
            "beside the spec or in the current folder, and PUT /v1/files/{name} stores one"
        )

    def _uploaded(self, name: str) -> str | None:
        with suppress(InputError):
            if stored := self._store.named_file(self._owner, upload_name(name)):
                return stored.sha256
        return None

    def _from_disk(self, name: str, path: Path) -> Path:
        files.check_size(name, files.size(path), self._settings.max_file_bytes)
        self.on_disk[files.digest(path)] = path
        return path

    def _fetched(self, name: str, sha256: str) -> Path:
        try:
            path = self._held.enter_context(fetched(self._store, self._settings, sha256))
        except OSError as error:
            raise UnavailableError(f"Cannot make a copy of {name!r} to read: {error}") from None
        if path is None:
            raise ConflictError(f"{name!r} was pruned a moment ago. Send it again.")
        return path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self._held.close()


def keep_files(sweep: Admitted, store: Store, owner: str) -> list[Bound]:
    """Store the files that a sweep names, so that nothing done to them later can reach it."""
    digests = [named.sha256 for task in tasks_of(sweep.spec) if (named := file_of(task))]
    for sha256, path in sweep.on_disk.items():
        if sha256 in digests:
            _keep(store, sha256, path, owner)
    return [Bound(sha256) for sha256 in digests if sha256]


def keep_working_folder(sweep: Admitted, store: Store, settings: Settings) -> Bound | None:
    """A Ray job's, which goes with the job, while its sweep may pass to another dispatcher."""
    spec = sweep.spec
    recipes = (spec.recipe(arm, spec.values_of(arm)[0]) for arm in spec.arms)
    if not (folder := ray_job_folder()) or not any(recipe.user_code for recipe in recipes):
        return None
    if not (size := files.size(folder)):
        return None
    files.check_size("--working-dir", size, settings.max_file_bytes)
    _keep(store, sha256 := files.digest(folder), folder, OPERATOR)
    return Bound(sha256, str(folder))


def _keep(store: Store, sha256: str, path: Path, owner: str) -> None:
    """Copy a file or folder of this machine into the store, unless it has that content."""

    def unchanged() -> Iterator[bytes]:
        yield from files.pieces(path)
        if files.digest(path) != sha256:
            raise InputError(f"{path} changed while it was read. Submit again once it is at rest.")

    store.add_content(
        sha256, unchanged(), size=files.size(path), folder=path.is_dir(), sender=owner
    )


@contextmanager
def fetched(store: Store, settings: Settings, sha256: str) -> Iterator[Path | None]:
    """A stored content, in this machine's cache. None if the store does not have it."""
    cache = FileCache(settings)
    with cache.held(sha256) as path:
        if cache.has(sha256):
            yield path
        elif content := store.content(sha256):
            try:
                cache.put(sha256, store.pieces(content), size=content.size, folder=content.folder)
            except UnavailableError:
                raise
            except NstarError as error:
                raise UnavailableError(f"The database's copy is damaged: {error}") from None
            yield path
        else:
            yield None


def needs_of(
    recipe: Recipe, store: Store, settings: Settings, sweep: str | Admitted
) -> tuple[Need, ...]:
    """The files of a recipe, for a stored sweep by its id or for one that is only planned."""
    needs = []
    if (named := file_of(recipe.task)) and (sha256 := named.sha256):
        path = None if isinstance(sweep, str) else sweep.on_disk.get(sha256)
        source = partial(nullcontext, path) if path else partial(fetched, store, settings, sha256)
        needs.append(Need(sha256, source, sha256=sha256, label=named.name))
    if recipe.user_code and isinstance(sweep, str) and (folder := _working_folder(store, sweep)):
        source = partial(fetched, store, settings, folder.sha256)
        needs.append(Need(f"{WORKING_FOLDER}{folder.working_folder}", source, folder.sha256))
    return tuple(needs)


@lru_cache(maxsize=1024)
def _working_folder(store: Store, sweep_id: str) -> Bound | None:
    return store.working_folder(sweep_id)
