import os

import pytest

from featurestore.definitions.loading import load, parse_yaml
from featurestore.errors import DefinitionError

LONG = "x" * 10_000


@pytest.mark.parametrize(
    "text",
    [
        f"a: &a {LONG}\nb: [{'*a, ' * 3_000}]",
        f"a: &a {{? {LONG} : 1}}\nb: [{'*a, ' * 3_000}]",
        f"---\na: &a {LONG}\nb: [{'*a, ' * 600}]\n" * 2,
    ],
    ids=["values", "keys", "documents"],
)
def test_long_text_that_is_aliased_many_times_is_refused(text):
    with pytest.raises(DefinitionError, match="over 10,000,000 characters once its aliases are expanded"):
        parse_yaml(text.encode(), "features.yaml")


def test_a_pipe_in_a_folder_of_definitions_is_skipped(tmp_path):
    (tmp_path / "a.yaml").write_text("sources: {rows: {path: rows.csv}}")
    os.mkfifo(tmp_path / "b.yaml")
    assert [each.name for each in load(tmp_path)] == ["rows"]
