"""`profile`, `rank`, `compare`, `embed` and `discover`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from featurestore.cli.app import completing, json_option, main, open_store, set_or_build
from featurestore.cli.output import abridged, print_fields, print_heading, print_json, print_line, print_table, say
from featurestore.errors import counted

if TYPE_CHECKING:
    from featurestore.analysis.result import Analysis

# Spelled out so that `--help` imports nothing. A test holds them to the code's own.
VIEWS = ("distributions", "transforms", "boxes", "qq", "missing", "classes", "correlation", "loadings")
METHODS = (
    "mutual_info", "anova", "chi_square", "cramers_v", "point_biserial", "correlation", "logistic", "redundancy",
    "forward", "backward", "permutation",
)  # fmt: skip
MODELS = ("linear", "knn", "tree", "forest", "boosting")
_PREVIEW_ROWS = 10
Command = Callable[..., None]

plot_option = click.option("--plot", type=click.Path(dir_okay=False), help="Draw a figure: a .png, .svg or .pdf file.")
seed_option = click.option("--seed", default=0, show_default=True, help="The seed of every random choice.")


def _choice(name: str, options: tuple[str, ...], help: str) -> Callable[[Command], Command]:
    return click.option(name, type=click.Choice(options), default=options[0], show_default=True, help=help)


@main.command()
@click.argument("reference", metavar="SET_BUILD_OR_SOURCE", shell_complete=completing("sets", "builds", "sources"))
@_choice("--view", VIEWS, "What to show.")
@click.option("-c", "--column", "columns", multiple=True, help="Only this column. Repeat it for several.")
@click.option("--label", help="The column of classes to count and to group by. By default, the set's label.")
@plot_option
@json_option
def profile(as_json: bool, **options: Any) -> None:
    """Describe the columns of a set's train rows, or of a source.

    Outliers lie over 1.5 interquartile ranges beyond a quartile. Kurtosis is 0 for a normal distribution.

    Example: featurestore profile fraud --view boxes --plot boxes.png
    """
    analysis = open_store().profile(**options)
    _show(analysis, as_json, options, fields={name: analysis.summary[name] for name in ("duplicates", "classes")})


@main.command()
@click.argument("reference", metavar="SET_OR_BUILD", shell_complete=set_or_build)
@_choice("--method", METHODS, "How to score.")
@_choice("--by", ("column", "raw"), "With raw, add the scores up by the raw column that each is made from.")
@click.option("--model", type=click.Choice(MODELS), help="For permutation: boosting by default.")
@click.option("--metric", help="For permutation: a scikit-learn scorer. The default is as for compare.")
@plot_option
@json_option
def rank(as_json: bool, **options: Any) -> None:
    """Score each feature column on the train rows, best first.

    A set's `select` takes the same methods, but for permutation.

    Example: featurestore rank fraud --method anova --plot rank.png
    """
    _show(open_store().rank(**options), as_json, options)


@main.command()
@click.argument("references", metavar="SET_OR_BUILD...", nargs=-1, required=True, shell_complete=set_or_build)
@_choice("--model", MODELS, "For classes, linear is logistic regression.")
@click.option(
    "-k", "--k", type=int, multiple=True, help="The neighbours of knn: 5 by default. Repeat it to try several."
)
@click.option("--folds", default=5, show_default=True, help="How many folds.")
@click.option("--repeats", default=1, show_default=True, help="How many times to shuffle and score again.")
@click.option("--shuffle/--no-shuffle", default=True, show_default=True, help="Folds by time are never shuffled.")
@click.option(
    "--metric",
    multiple=True,
    help="A scikit-learn scorer. Repeat it for several. By default roc_auc for two classes, balanced_accuracy for "
    "more, and r2 for a quantity.",
)
@click.option("--sample", default=100_000, show_default=True, help="The most train rows to use from each set.")
@seed_option
@click.option("-o", "--output", type=click.Path(dir_okay=False), help="A .parquet or .csv file for the predictions.")
@plot_option
@json_option
def compare(references: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Cross-validate one model on several sets or versions.

    Features are refitted inside each fold, and folds follow a set's split by time or by group.

    Example: featurestore compare fraud@1 fraud@2 --model forest --metric roc_auc
    """
    _show(open_store().compare(*references, **options), as_json, options, hide="folds")
    if options["output"]:
        say(f"Wrote the out-of-fold predictions to {options['output']}.")


@main.command()
@click.argument("reference", metavar="SET_OR_BUILD", shell_complete=set_or_build)
@_choice("--method", ("tsne", "umap"), "umap needs the package umap-learn.")
@click.option("--perplexity", type=float, help="For tsne: 30 by default, or less for a small set.")
@click.option("--neighbors", type=int, help="For umap: 15 by default, or less for a small set.")
@click.option("--standardize/--no-standardize", default=True, show_default=True, help="Give columns equal weight.")
@click.option("--sample", default=5_000, show_default=True, help="The most train rows to use.")
@seed_option
@click.option("-o", "--output", type=click.Path(dir_okay=False), help="A .parquet file for the coordinates.")
@plot_option
@json_option
def embed(as_json: bool, **options: Any) -> None:
    """Lay the train rows out on a plane, by t-SNE or UMAP.

    The coordinates cannot be computed for new rows, so they are not model inputs.

    Example: featurestore embed fraud --perplexity 50 -o points.parquet --plot points.png
    """
    analysis = open_store().embed(**options)
    _show(analysis, as_json, options, most=_PREVIEW_ROWS)
    if options["output"]:
        say(f"Wrote {counted(len(analysis.arrow), 'row')} to {options['output']}.")


@main.command()
@click.argument("training_set", metavar="SET", shell_complete=set_or_build)
@click.option("-o", "--output", type=click.Path(dir_okay=False), help="A .yaml file for the definitions.")
@click.option("--budget", default="10m", show_default=True, help="How long to search, such as 90s.")
@click.option("--max", default=50, show_default=True, help="The most columns to propose.")
@click.option("--sample", default=50_000, show_default=True, help="The most train rows to use.")
@click.option("--known", multiple=True, help="A column that is known at the row's time, though the row arrives later.")
@click.option("--exclude", multiple=True, help="A source, or a source.column, to make no feature of.")
@click.option("--untimed", is_flag=True, help="Let timed rows aggregate sources that have no time.")
@seed_option
@plot_option
@json_option
def discover(as_json: bool, **options: Any) -> None:
    """Search for features that help to predict a set's label.

    They are written as ordinary definitions, with a set SET_plus that adds them. Nothing is registered.

    Example: featurestore discover fraud -o found.yaml --budget 2m
    """
    found = open_store().discover(**options)
    if as_json:
        print_json(found.to_json() | {"definitions": found.definitions})
        return
    print_heading(found.title)
    if kept := found.arrow[: len(found.features)].select(["feature", "gain", "score"]).to_pylist():
        print_table(list(kept[0]), (row.values() for row in kept))
    for note in found.notes:
        say(note)
    if options["plot"]:
        say(f"Drew {options['plot']}.")
    if kept and options["output"]:
        say(f"Wrote {options['output']}. Read it, register it, and fetch {found.training_set}.")
    elif kept:
        say("To write their definitions, add -o found.yaml.")


def _show(
    analysis: Analysis,
    as_json: bool,
    options: dict[str, Any],
    *,
    fields: dict[str, Any] | None = None,
    hide: str | None = None,
    most: int | None = None,
) -> None:
    if as_json:
        print_json(analysis.to_json())
    else:
        table = analysis.arrow[:most].drop_columns([hide] if hide else [])
        print_heading(analysis.title)
        print_table(table.column_names, abridged([*zip(*(each.to_pylist() for each in table.columns), strict=True)]))
        if fields:
            print_line()
            print_fields(fields)
    for note in analysis.notes:
        say(note)
    if options["plot"]:
        say(f"Drew {options['plot']}.")
