"""Writes docs/reference/ from the code. Run `python -m docs.generate` after changing a command or a setting."""

import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel

from featurestore import FeatureStore, Pipeline, TrainingData, check_transform, errors, limits, results
from featurestore.cli import main
from featurestore.definitions import feature, objects, selectors, source, training_set
from featurestore.expr.functions import ALIASES, FUNCTIONS
from featurestore.transforms.catalogue import all_transforms

FOLDER = Path(__file__).with_name("reference")
KEYWORDS = FOLDER.parents[1] / "featurestore/definitions/keywords.pyi"
_OTHER_ERRORS = [
    ("`file`", "The system could not read or write a file."),
    ("`usage`", "The command's arguments are wrong."),
    ("`refused`", "Any other refusal."),
]


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def settings_table(*models: type[BaseModel]) -> str:
    def row(name: str, field: Any) -> tuple[str, str, str]:
        empty = field.default_factory or field.default in (None, (), {}, "")
        default = (
            "required" if field.is_required() else "" if empty else f"`{json.dumps(field.default).strip(chr(34))}`"
        )
        choices = ", ".join(f"`{choice}`" for choice in dict.fromkeys(_choices(field.annotation)))
        one_of = f" One of {choices}." if "," in choices and choices not in field.description else ""
        return f"`{field.alias or name}`", default, field.description + one_of

    return table(["Setting", "Default", "Meaning"], [row(*item) for m in models for item in m.model_fields.items()])


def _choices(annotation: Any) -> list[str]:
    inner = get_args(annotation)
    return list(inner) if get_origin(annotation) is Literal else [choice for each in inner for choice in _choices(each)]


def _error_kinds(error: type[errors.FeatureStoreError]) -> Iterable[tuple[str, str]]:
    for each in error.__subclasses__():
        if each.__module__ == errors.__name__:
            yield f"`{each.kind}`", inspect.getdoc(each)
            yield from _error_kinds(each)


def commands() -> list[str]:
    def help_of(command: click.Command, name: str) -> str:
        context = click.Context(command, info_name=name, terminal_width=110, **main.context_settings)
        return f"```text\n{command.get_help(context)}\n```"

    parts = [
        "# Commands",
        "Results go to stdout, and progress and messages to stderr. The exit code is 0 on success, 1 on a refusal or a "
        "failed check, and 2 on wrong usage.",
        'With `--json`, a refusal is also printed to stdout, as `{"error": KIND, "message": TEXT}`.',
        table(["Kind", "Means"], [*_error_kinds(errors.FeatureStoreError), *_OTHER_ERRORS]),
        help_of(main, "featurestore"),
        "For shell completion, which includes the names in the store, add this to `~/.bashrc`. For zsh, write "
        "`zsh_source`.",
        '```sh norun\neval "$(_FEATURESTORE_COMPLETE=bash_source featurestore)"\n```',
    ]
    for name, command in sorted(main.commands.items()):
        parts += [f"## {name}", help_of(command, f"featurestore {name}")]
    return parts


def definitions() -> list[str]:
    sections = {
        "Any definition": [objects.About],
        "Sources": [source.SourceSettings, source.Location],
        "Features": [feature.Guards],
        "Checks": [source.SourceChecks],
        "Training sets": [training_set.SetSettings],
        "Selectors": [selectors.Selector],
        "`split`": [training_set.Split],
        "`drop`": [training_set.Drop],
        "`drop.outliers`": [training_set.Outliers],
        "`select`": [training_set.Select],
        "`resample`": [training_set.Resample],
    }
    parts = [
        "# Definitions",
        "A file is YAML 1.2 with up to three sections, `sources`, `features` and `training_sets`, each a map from "
        "names to settings. A feature also has a `transform` and [its settings](transforms.md).",
    ]
    for title, models in sections.items():
        parts += [f"## {title}", inspect.getdoc(models[0]), settings_table(*models)]
    return parts


def transforms() -> list[str]:
    every = all_transforms()
    parts = ["# Transforms", "NULL in gives NULL out, unless a transform says otherwise. Fits see train rows only."]
    parts.append(", ".join(f"[{name}](#{name})" for name in every))
    for name, transform in every.items():
        inverse = " It has an inverse." if "Transform.invert" not in transform.invert.__qualname__ else ""
        parts += [f"## {name}", inspect.getdoc(transform) + inverse, settings_table(transform)]
    return parts


def formulas() -> list[str]:
    def spellings(name: str) -> str:
        others = ", ".join(f"`{alias}`" for alias, target in ALIASES.items() if target == name)
        return f" Also {others}." if others else ""

    return [
        "# Formulas",
        "A formula is one SQL expression. It has `+ - * / % ^ ||`, comparisons, `AND`, `OR`, `NOT`, `BETWEEN`, `IN`, "
        "`IS NULL`, `LIKE`, `CASE`, `CAST`, `INTERVAL` and the functions below. A result outside a function's domain, "
        "a failed cast and an integer overflow are NULL. Patterns are RE2's.",
        "What SQL and Python would read differently is refused, such as `log(x)`, `-x^2` and `a < b < c`.",
        table(
            ["Function", "Gives"],
            [(f"`{name}({each.parameters})`", each.doc + spellings(name)) for name, each in sorted(FUNCTIONS.items())],
        ),
    ]


def python() -> list[str]:
    def describe(name: str, member: Any) -> list[str]:
        if not callable(member):
            return [f"### {name}", inspect.getdoc(member)]
        given = [
            p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values() if p.name != "self"
        ]
        return [f"### {name}", f"`{name}{inspect.Signature(given)}`", inspect.getdoc(member)]

    parts = [
        "# Python",
        "Every refusal is a `featurestore.FeatureStoreError`. Messages go to the logger `featurestore`.",
    ]
    for kind in (FeatureStore, TrainingData, Pipeline):
        parts += [f"## {kind.__name__}", inspect.getdoc(kind)]
        for name, member in inspect.getmembers(kind):
            parts += describe(name, member) if not name.startswith("_") else []
    return [*parts, "## Functions", *describe("check_transform", check_transform), *result_types()]


def result_types() -> list[str]:
    def row(kind: type) -> tuple[str, str, str]:
        fields = (name for base in reversed(kind.__mro__) for name in inspect.get_annotations(base))
        return f"`{kind.__name__}`", inspect.getdoc(kind), ", ".join(f"`{name}`" for name in fields)

    kinds = [kind for kind in vars(results).values() if inspect.isclass(kind) and results.Result in kind.__mro__[1:]]
    return [
        "## Results",
        "These are in `featurestore.results`. Each is the dict that `--json` prints, and its entries are also typed "
        'attributes: `found.ok` is `found["ok"]`.',
        table(["Result", "What it is", "Entries"], map(row, kinds)),
    ]


def limits_page() -> list[str]:
    found = re.findall(r"((?:^#.*\n)+)(\w+) =", inspect.getsource(limits), re.MULTILINE)
    rows = [(" ".join(comment.replace("# ", "").split()), f"{getattr(limits, name):,}") for comment, name in found]
    return [
        "# Limits",
        "Input past one of these is refused at once, unless its row says otherwise.",
        table(["What", "Most"], rows),
    ]


def keywords() -> str:
    """A stub with the keyword arguments of `Source`, `TrainingSet` and, for each transform, `Feature`."""

    def hint(annotation: Any) -> str:
        """Settings take shorthands, so only choices and flags are narrower than Any."""
        if get_origin(annotation) is Literal:
            return f"Literal[{', '.join(map(json.dumps, get_args(annotation)))}]"
        return "bool" if annotation is bool else "Any"

    def method(*models: type[BaseModel], first: str = "", last: str = "") -> str:
        fields = {field.alias or name: field for model in models for name, field in model.model_fields.items()}
        own = (
            f"{name}: {hint(each.annotation)}{'' if each.is_required() else ' = ...'}" for name, each in fields.items()
        )
        parameters = ", ".join(filter(None, ["self, name: str, /, *", first, *own, last]))
        lines = textwrap.wrap(parameters.replace(": ", ":\0").replace(" = ", "\0=\0").replace('", ', '",\0'), 110)
        return (
            "    def __init__(\n"
            + "".join(f"        {line}\n" for line in lines).replace("\0", " ")
            + "    ) -> None: ..."
        )

    overloads = [
        method(transform, feature.Guards, objects.About, first=f'transform: Literal["{name}"]')
        for name, transform in all_transforms().items()
        if transform.__module__.startswith("featurestore.")
    ]
    overloads.append(method(first="transform: Any", last="**settings: Any"))  # a plug-in's
    parts = [
        "# Written by `python -m docs.generate`.\n# fmt: off\n# ruff: noqa\nfrom typing import Any, Literal, overload",
        f"class SourceKeywords:\n{method(source.Location, source.SourceSettings, objects.About)}",
        f"class SetKeywords:\n{method(training_set.SetSettings, objects.About)}",
        "class FeatureKeywords:\n" + "\n".join(f"    @overload\n{each}" for each in overloads),
    ]
    return "\n\n".join(parts) + "\n"


def pages() -> dict[Path, str]:
    makers = {"commands": commands, "definitions": definitions, "transforms": transforms, "formulas": formulas}
    note = "<!-- Written by `python -m docs.generate`. -->"
    return {KEYWORDS: keywords()} | {
        FOLDER / f"{name}.md": "\n\n".join([note, *make()]) + "\n"
        for name, make in (makers | {"python": python, "limits": limits_page}).items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
