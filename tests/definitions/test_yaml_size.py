import pytest

from featurestore.definitions.loading import parse_yaml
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
