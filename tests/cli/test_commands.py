import json
import os
import re
import subprocess
import sys

import click
import pytest

from featurestore import FeatureStore
from featurestore.cli import main
from featurestore.cli.output import safe

ROWS = "x,colour,y\n1,red,0\n3,\x1b[2Jblue,1\n"
FEATURES = {
    "z": {"transform": "standardize", "input": "rows.x", "description": "[bold]plain[/] \x1b]0;title\x07"},
    "seen": {"transform": "count_encode", "input": "rows.colour"},
}


@pytest.fixture
def built(store, define):
    define(ROWS, FEATURES, label="y")
    return store.build("t").build


def run(*arguments, **environment):
    command = [sys.executable, "-X", "importtime", "-m", "featurestore", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ | environment)
    return done.stdout, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("name", sorted(main.commands))
def test_every_command_is_a_method_and_has_an_example(name):
    command = main.commands[name]
    assert callable(getattr(FeatureStore, name))
    assert f"featurestore {name}" in command.help.partition("Example")[2]
    assert name == "serve" or any(
        "--json" in option.opts for option in command.params if isinstance(option, click.Option)
    )


def test_the_starter_project_runs(cli, tmp_path):
    cli("init", "demo")
    cli("register", "demo/features.yaml", "-m", "first")
    assert "Built churn@1" in cli("fetch", "churn", "--split", "test", "-o", "test.csv").stderr
    assert len((tmp_path / "test.csv").read_text().splitlines()) == 1 + 199
    assert (
        json.loads(cli("transform", "churn", "demo/data/new_reviews.csv", "-o", "new.csv", "--json").stdout)["rows"]
        == 5
    )
    assert "would replace" in cli("init", "demo", code=1).stderr


def test_json_has_the_documented_fields(cli, built):
    def ask(*arguments):
        return json.loads(cli(*arguments, "--json").stdout)

    assert (
        ask("build", "t").items() >= {"build": built, "reused": True, "rows": {"train": 2}, "mlflow_run": None}.items()
    )
    assert [(each["name"], each["version"]) for each in ask("list", "features")] == [("seen", 1), ("z", 1)]
    assert [each["build"] for each in ask("list", "builds")] == [built]
    assert ask("show", "z@1")["fits"][0]["parameters"] == {"mean": 2, "scale": 1}
    (event,) = ask("audit", "z")
    assert event.items() >= {"name": "z", "version": 1, "author": "tester", "message": "", "builds": [built]}.items()
    assert ask("show", event["hash"][:8])["name"] == "z"
    assert ask("fetch", built)["preview"][0] == {"_split": "train", "z": -1, "seen": 1, "y": 0}


def test_users_text_cannot_drive_the_terminal(cli, built):
    shown = "".join(cli(*arguments).output for arguments in (["list", "features"], ["show", "z"], ["show", built]))
    assert r"[bold]plain[/] \x1b]0;title\x07" in shown and r"\x1b[2Jblue" in shown
    assert "\x1b" not in shown
    assert safe("a\u202eb\n", lines=True) == "a\\u202eb\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["register", "absent.yaml"], "cannot read absent.yaml: No such file"),
        (["build", "tt"], "there is no set 'tt'. Did you mean 't'?"),
        (["show", "z@9"], "no version 9"),
        (["show", "z@abc"], "eight or more characters"),
        (["fetch", "t", "-o", "out.txt"], "End the name with .parquet or .csv"),
        (["fetch", "t", "-o", "absent/out.csv"], "there is no folder absent"),
        (["fetch", "t", "--split", "test", "-o", "out.csv"], "has no test rows"),
        (["transform", "t", "absent.csv", "-o", "out.csv"], "absent.csv"),
    ],
)
def test_a_mistake_gets_one_message_and_exit_1(cli, built, tmp_path, arguments, words):
    result = cli(*arguments, code=1)
    assert words in result.stderr.partition("Error: ")[2]
    assert not result.stdout and not list(tmp_path.glob("*out*"))


def test_wrong_usage_exits_2(cli):
    assert "'things' is not one of" in cli("list", "things", code=2).stderr


def test_help_and_listing_import_nothing_heavy(built):
    heavy = {"pandas", "numpy", "pyarrow", "duckdb", "sklearn", "mlflow", "alembic", "pydantic", "rich"}
    assert run("--help")[1].isdisjoint(heavy | {"sqlalchemy"})
    listing, imported = run("list", "features")
    assert "standardize" in listing and imported.isdisjoint(heavy)


def test_the_shell_completes_names_from_the_store(built):
    request = {"_FEATURESTORE_COMPLETE": "bash_complete", "COMP_WORDS": "featurestore show se", "COMP_CWORD": "2"}
    assert run(**request)[0].split() == ["plain,seen"]


@pytest.mark.parametrize("command", [["fetch", "t"], ["transform", "t", "rows.csv"]])
def test_formulas_in_an_exported_csv_are_escaped_and_counted_unless_exact(cli, store, define, tmp_path, command):
    define("note,n\n=1+1,1\n@SUM(A1),2\nplain,3\n", features=["rows.note"])
    store.build("t")
    said = cli(*command, "-o", "safe.csv").stderr
    assert re.search(r"\b2 .*--exact", said)
    assert "'=1+1" in (tmp_path / "safe.csv").read_text()
    assert "--exact" not in cli(*command, "-o", "exact.csv", "--exact").stderr
    assert "'=" not in (tmp_path / "exact.csv").read_text()


def test_a_build_as_of_an_earlier_time_says_so(cli, store, define):
    define("at,x\n2026-01-01 10:00,1\n2026-01-03 10:00,2\n", features=["rows.x"], sources={"rows": {"time": "at"}})
    today, done = store.build("t").build, cli("build", "t", "--as-of", "2026-01-02")
    assert "1 train rows" in done.stderr
    assert "as of 2026-01-02 00:00:00 UTC" in done.stderr
    assert "2026-01-02 00:00:00 UTC" in cli("show", then := done.stdout.strip()).stdout
    assert json.loads(cli("diff", then, today, "--json").stdout)["causes"] == ["as_of"]
    assert "never changes" in cli("fetch", today, "--as-of", "2026-01-02", code=1).stderr
