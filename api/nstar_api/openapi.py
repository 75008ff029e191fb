"""Describes the bodies that routes read for themselves, since they take YAML as well as JSON."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from nstar.spec.sweep import SweepSpec
from nstar_api.errors import ErrorReply

_REFERENCE = "#/components/schemas/{model}"
_described: list[type[BaseModel]] = [ErrorReply]

EXAMPLE_SPEC = {
    "name": "first sweep",
    "task": {"kind": "separation", "noise": 0.1},
    "dims": [8, 16, 32],
    "seeds": 8,
    "arms": {
        kind: {
            "model": {
                "kind": kind,
                "channels": {"first": 2, "middle": 2, "last": 4},
                "activations": {"first": "square", "middle": "identity", "last": "square"},
                "init": "pooling",
            },
            "training": {"lr": 0.01, "steps": steps, "restarts": 4},
        }
        for kind, steps in (("cnn", 2000), ("lcn", 4000))
    },
}


def document_body(model: type[BaseModel], example: dict[str, Any]) -> dict[str, Any]:
    """``openapi_extra`` for a route whose body is a ``model``."""
    _described.append(model)
    content = {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}, "example": example}
    return {
        "requestBody": {
            "required": True,
            "description": "JSON or YAML, under any content type.",
            "content": {"application/json": content, "application/yaml": content},
        }
    }


SPEC_BODY = document_body(SweepSpec, EXAMPLE_SPEC)


def complete(app: FastAPI) -> None:
    """Add those bodies' schemas, and the token, to the app's OpenAPI document."""
    generated = app.openapi

    def openapi() -> dict[str, Any]:
        if app.openapi_schema is None:
            document = generated()
            models = [(model, "validation") for model in _described]
            _, schemas = models_json_schema(models, ref_template=_REFERENCE)  # type: ignore[arg-type]
            document["components"]["schemas"] |= schemas["$defs"]
            if app.state.settings.token is not None:
                bearer = {"type": "http", "scheme": "bearer"}
                document["components"]["securitySchemes"] = {"token": bearer}
                document["security"] = [{"token": []}]
        return generated()

    app.openapi = openapi  # type: ignore[method-assign]
