"""What the plug-ins offer, in a form that holds none of their code."""

from typing import Any

from pydantic import BaseModel

from nstar.plugins.registry import Role
from nstar.spec.parameters import Stamp, parameter_section


class Description(BaseModel, frozen=True):
    role: Role
    kind: str
    summary: str
    """The definition's docstring."""
    stamp: Stamp

    def json_schema(self) -> dict[str, Any]:
        """Of its section in a spec."""
        section = parameter_section(self.role, self.kind, self.stamp.parameters)
        described = {"description": self.summary, "x-plugin-sha256": self.stamp.sha256}
        return section.model_json_schema() | described


class Offer(BaseModel, frozen=True):
    descriptions: tuple[Description, ...] = ()
    fault: str | None = None
    """Why some plug-ins that should be here are not."""

    def of(self, role: Role) -> list[Description]:
        return [description for description in self.descriptions if description.role == role]
