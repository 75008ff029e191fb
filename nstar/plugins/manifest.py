"""What plug-ins offer, in a form that holds none of their code."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from nstar.plugins.registry import Role

Product = Literal["module", "estimator", "task", "loss", "metric", "trial"]


class PluginRef(BaseModel):
    """What a spec records of a plug-in at submission, so that it can be read again without it."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    sha256: str | None = None
    """The hash of the code. If it is given, the plug-in must match."""
    builds: Product
    """What the plug-in's definition makes."""
    parameters: str = "{}"
    """The JSON schema of each parameter, as JSON."""
    classify: bool | None = Field(None, exclude_if=lambda value: value is None)
    """Whether a task's targets are class indices. Unset if it does not say."""
    finite: bool = Field(False, exclude_if=lambda value: not value)
    """Whether a task takes no n, and returns its whole population."""


class PluginEntry(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    role: Role
    kind: str
    summary: str
    """The definition's docstring."""
    ref: PluginRef = Field(alias="stamp")
    place: str = ""
    """Its file and line."""


class PluginManifest(BaseModel, frozen=True):
    descriptions: tuple[PluginEntry, ...] = ()
    fault: str | None = None
    """Why some plug-ins that should be here are not."""
    in_doubt: frozenset[str] = Field(frozenset(), exclude=True)
    """Names of built-ins that those plug-ins may take the place of."""
    read: dict[str, str] = {}
    """By path, digests of the helpers and files that importing read, as for a default."""

    def of(self, role: Role) -> dict[str, PluginEntry]:
        """By kind. Of two with one name, the later counts."""
        return {entry.kind: entry for entry in self.descriptions if entry.role == role}

    def kinds(self, role: Role) -> list[str]:
        return list(self.of(role))

    def find(self, role: Role, kind: str) -> PluginRef | None:
        return entry.ref if (entry := self.of(role).get(kind)) else None
