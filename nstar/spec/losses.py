"""The loss that gradient descent minimises."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, GetJsonSchemaHandler

from nstar.plugins.registry import Role
from nstar.spec.base import KindSection
from nstar.spec.kinds import Kinds


class Loss(KindSection):
    role: ClassVar[Role] = "loss"


def _spelled_out(value: Any) -> Any:
    if not isinstance(value, str | dict | Loss):
        raise ValueError("must be a name, such as mse, or a mapping with a kind")
    return {"kind": value} if isinstance(value, str) else value


class _OrName(BeforeValidator):
    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        return {"anyOf": [{"type": "string", "enum": list(LOSSES.sections)}, handler(schema)]}


LOSSES = Kinds("loss", {"loss": Loss})
AnyLoss = Annotated[Loss, LOSSES, _OrName(_spelled_out)]
DEFAULT_LOSS: Any = Field(
    default_factory=lambda: LOSSES.sections["mse"](kind="mse"), json_schema_extra={"default": "mse"}
)
