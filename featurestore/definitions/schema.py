"""The JSON Schema of a definition file, with which an editor completes and checks its settings."""

import inspect
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from featurestore.definitions.feature import Guards
from featurestore.definitions.objects import About
from featurestore.definitions.selectors import Selector
from featurestore.definitions.source import Location, SourceSettings
from featurestore.definitions.training_set import SetSettings
from featurestore.transforms.catalogue import all_transforms

JsonSchema = dict[str, Any]


def definitions_schema() -> JsonSchema:
    """It covers the plug-ins that are installed. It allows more than `register` does, which has the last word."""
    transforms = all_transforms()
    models: list[type[BaseModel]] = [About, Guards, Location, Selector, SetSettings, SourceSettings]
    references, found = models_json_schema([(each, "validation") for each in [*models, *transforms.values()]])
    parts = {name: _with_shorthands(schema) for name, schema in found["$defs"].items()}

    def settings(*models: type[BaseModel], **others: JsonSchema) -> JsonSchema:
        schemas = [parts[references[model, "validation"]["$ref"].rpartition("/")[2]] for model in models]
        own = {name: each for schema in schemas for name, each in schema["properties"].items() if name != "data"}
        required = [name for schema in schemas for name in schema.get("required", ())]
        return {"type": "object", "properties": own | others, "required": required, "additionalProperties": False}

    selector = references[Selector, "validation"]
    choice = {"anyOf": [{"type": "string"}, selector]}
    cases = []
    for name, transform in transforms.items():
        then = settings(transform, Guards, About, transform={})
        if given := transform.model_fields.get("input"):
            choices = [choice, {"type": "array", "items": choice}]
            then["properties"]["input"] = {"description": given.description, "anyOf": choices}
        cases.append({"if": {"properties": {"transform": {"const": name}}, "required": ["transform"]}, "then": then})
    names = [{"const": name, "description": inspect.getdoc(each) or name} for name, each in transforms.items()]
    feature = {"type": "object", "properties": {"transform": {"anyOf": names}}, "required": ["transform"]}
    sections = {
        "sources": settings(SourceSettings, Location, About),
        "features": feature | {"allOf": cases},
        "training_sets": settings(SetSettings, About),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {name: {"additionalProperties": each} for name, each in sections.items()},
        "additionalProperties": False,
        "$defs": parts,
    }


def _with_shorthands(model: JsonSchema) -> JsonSchema:
    """A list or a group of settings may be written as one value, as in `key: id` and `split: none`."""

    def widened(setting: JsonSchema) -> JsonSchema:
        forms = setting.get("anyOf", [setting])
        items = [form["items"] for form in forms if form.get("items")]
        is_compound = any("$ref" in form or form.get("type") == "array" for form in forms)
        scalars = [{"type": ["string", "number", "boolean"]}] if is_compound else []
        return {"description": setting.get("description", ""), "anyOf": [*forms, *items, *scalars, {"type": "null"}]}

    return model | {"properties": {name: widened(each) for name, each in model.get("properties", {}).items()}}
