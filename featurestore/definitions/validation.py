"""Turning pydantic's findings into one message that names the setting and the way out."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from featurestore.errors import DefinitionError, suggest

Model = TypeVar("Model", bound=BaseModel)
# The keys and positions that lead to a setting.
SettingPath = tuple[str | int, ...]


class StrictModel(BaseModel):
    """A frozen group of settings in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class SettingError(DefinitionError):
    """`steps` lead from a definition to the setting at fault, so that a file's line can be given."""

    def __init__(self, message: str, steps: SettingPath = ()) -> None:
        super().__init__(message)
        self.steps = steps


def validate(model: type[Model], settings: Mapping[str, Any], *, also: Iterable[str] = ()) -> Model:
    """`settings` as a `model`. `also` are the keys that may stand beside the model's own."""
    try:
        return model.model_validate(settings)
    except ValidationError as failure:
        # A union reports once for each of its forms. An unknown key, our own words and depth each mark the one meant.
        def telling(error: ErrorDetails) -> tuple[bool, bool, int, bool]:
            kind, depth = error["type"], len(_steps(error, settings))
            return kind == "extra_forbidden", kind == "value_error", depth, not kind.endswith("_type")

        error = max(failure.errors(), key=telling)
    steps = _steps(error, settings)
    setting = ".".join(map(str, steps))
    if error["type"] == "extra_forbidden":
        message = f"unknown key '{setting}'.{suggest(str(steps[-1]), _keys_beside(model, steps, also))}"
    elif error["type"] == "missing":
        message = f"`{'.'.join([*map(str, steps), str(error['loc'][-1])])}` is required."
    elif error["type"] == "value_error":
        message = (f"`{setting}`: " if setting else "") + error["msg"].removeprefix("Value error, ").rstrip(".") + "."
    else:
        found = repr(error["input"])[:80]
        message = f"`{setting}`: {error['msg'].replace('Input', 'it', 1).replace('tuple', 'list')}, but is {found}."
    raise SettingError(message, steps)


def dump(model: BaseModel) -> dict[str, Any]:
    """The settings that differ from their defaults, as JSON."""
    return model.model_dump(mode="json", by_alias=True, exclude_defaults=True)


def as_list(given: Any) -> Any:
    """A setting that takes a list may be given as its one item."""
    return [given] if isinstance(given, str | Mapping) else given


def take(settings: dict[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    """Remove the model's keys from `settings`, and return them."""
    return {name: settings.pop(name) for name in model.model_fields if name in settings}


def _steps(error: ErrorDetails, value: Any) -> SettingPath:
    """The error's location without the names of union members."""
    steps = []
    for step in error["loc"]:
        in_list = isinstance(value, list | tuple) and isinstance(step, int) and step < len(value)
        if in_list or (isinstance(value, Mapping) and step in value):
            steps.append(step)
            value = value[step]
    return tuple(steps)


def _keys_beside(model: type[BaseModel], steps: SettingPath, also: Iterable[str]) -> list[str]:
    models, extra = [model], list(also) if len(steps) == 1 else []
    for step in steps[:-1]:
        fields = [field for each in models for name, field in each.model_fields.items() if step in (name, field.alias)]
        models = [inner for field in fields for inner in _models_in(field.annotation)] or models
    return [field.alias or name for each in models for name, field in each.model_fields.items()] + extra


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for inner in get_args(annotation) for model in _models_in(inner)]
