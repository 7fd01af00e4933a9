"""The API's description, with the fields and features of the build that is being served."""

from collections.abc import Mapping
from typing import Any

from featurestore import limits
from featurestore.deployment.online.retrieval import Retriever
from featurestore.expr.nodes import Type

Json = dict[str, Any]

_SCHEMAS: dict[Type, Json] = {
    "string": {"type": "string"},
    "int": {"type": "integer"},
    "float": {"type": "number"},
    "bool": {"type": "boolean"},
    "date": {"type": "string", "format": "date"},
    "timestamp": {"type": "string", "format": "date-time"},
    "list": {"type": "array", "items": {"type": "string"}},
}
_REFUSALS = {
    "413": f"More than {limits.REQUEST_BYTES:,} bytes or {limits.REQUEST_ROWS:,} rows.",
    "422": "A field is missing or wrong, or the time is before the publication's.",
    "503": "The online store is out of reach, its publication is stale, or a live source is silent.",
}


def describe(served: Retriever, *, secured: bool) -> Json:
    """The OpenAPI document. With `secured`, it asks for a token."""
    examples = {"row": {"row": _example(served)}, "batch": {"rows": [_example(served)]}}
    body = _json("Request", examples={name: {"value": value} for name, value in examples.items()})
    refusals = {status: {"description": text, **_json("Error")} for status, text in _REFUSALS.items()}
    features = {
        "summary": "The features of one row, or of a batch",
        "requestBody": {"required": True, **body},
        "responses": {"200": {"description": "The features.", **_json("Answer")}, **refusals},
    }
    health = {
        "summary": "Whether a request would be answered now",
        "security": [],
        "responses": {"200": {"description": "It would."}, "503": refusals["503"]},
    }
    metrics = {"summary": "Metrics for Prometheus", "responses": {"200": {"description": "The metrics, as text."}}}
    push = {
        "summary": "Add rows to a live source, all or none",
        "requestBody": {"required": True, **_json("Push")},
        "responses": {"200": {"description": "The rows are safe.", **_json("Pushed")}, **refusals},
    }
    paths = {"/features": {"post": features}, **{f"/push/{name}": {"post": push} for name in served.live_sources}}
    schemes = {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}} if secured else {}
    return {
        "openapi": "3.1.0",
        "info": {"title": f"Features of {served.pipeline.bundle.index.set}", "version": served.build},
        "paths": paths | {"/health": {"get": health}, "/metrics": {"get": metrics}},
        "components": {"schemas": _schemas(served), **schemes},
        "security": [{"token": []}] if secured else [],
    }


def _schemas(served: Retriever) -> Json:
    times = {
        time.name: _SCHEMAS[time.type] | {"description": "The row's time. Default: `at`."}
        for time in served.request.times
    }
    ids = _nullable({each.name: each.type for each in served.request.ids})
    history = _nullable({name: each.type for name, each in served.history.items()})
    request = {
        "row": _named("Row"),
        "rows": {"type": "array", "items": _named("Row"), "maxItems": limits.REQUEST_ROWS},
        "at": _SCHEMAS["timestamp"] | {"description": "The request's time. Default: now."},
        "override": _object({}, history) | {"description": "History values to use in place of the online store's."},
    }
    answer = {
        "features": {"oneOf": [_named("Features"), {"type": "array", "items": _named("Features")}]},
        "build": _SCHEMAS["string"],
        **_nullable({"published_at": "timestamp"}),
    }
    return {
        "Request": {"type": "object", "properties": request, "oneOf": [{"required": ["row"]}, {"required": ["rows"]}]},
        "Row": _object(_nullable(served.fields.types), times | ids),
        "Answer": _object(answer),
        "Features": _object(_nullable(served.pipeline.features)),
        "Error": _object({"error": _SCHEMAS["string"]}, {"field": _SCHEMAS["string"], "row": _SCHEMAS["int"]}),
        "Push": _object({"rows": {"type": "array", "items": {"type": "object"}, "maxItems": limits.REQUEST_ROWS}}),
        "Pushed": _object({"source": _SCHEMAS["string"], "rows": _SCHEMAS["int"], "new": _SCHEMAS["int"]}),
    }


def _example(served: Retriever) -> Json:
    values = {"string": "", "int": 0, "float": 0.0, "bool": False, "list": []}
    return {name: values.get(type) for name, type in served.fields.types.items()}


def _nullable(types: Mapping[str, Type]) -> Json:
    return {name: _SCHEMAS[type] | {"type": [_SCHEMAS[type]["type"], "null"]} for name, type in types.items()}


def _object(required: Json, optional: Json | None = None) -> Json:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def _named(schema: str) -> Json:
    return {"$ref": f"#/components/schemas/{schema}"}


def _json(schema: str, **more: Any) -> Json:
    return {"content": {"application/json": {"schema": _named(schema), **more}}}
