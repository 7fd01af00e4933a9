import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from featurestore import Feature, FeatureStoreError, Source, TrainingSet, limits
from featurestore.definitions.loading import from_document, load, parse_yaml

CLEAN = """\
sources:
  cars: {path: cars.csv, nulls: [NO, on]}
features:
  weight_z:
    transform: standardize
    input: cars.weight
    description: Größe
training_sets:
  light: {source: cars, features: [weight_z], split: {method: time, test: 2026-11-01}}
"""


def loaded(tmp_path, content):
    (path := tmp_path / "defs.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(each.kind, each.name, each.settings, each.about) for each in load(path)]


def refusal(tmp_path, content):
    with pytest.raises(FeatureStoreError) as caught:
        loaded(tmp_path, content)
    return str(caught.value).removeprefix(f"{tmp_path}/")


def test_words_that_older_yaml_reads_as_booleans_stay_text(tmp_path):
    assert loaded(tmp_path, CLEAN)[0] == ("source", "cars", {"nulls": ["NO", "on"]}, {})


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n"),
        CLEAN.rstrip(),
        f"---\n{CLEAN}...\n",
        CLEAN.replace("features:\n", "---\nfeatures:\n"),
    ],
    ids=["byte-order mark", "utf-16", "crlf", "trailing spaces", "no last newline", "markers", "two documents"],
)
def test_a_file_means_the_same_however_an_editor_saves_it(tmp_path, saved):
    assert loaded(tmp_path, saved) == loaded(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("input:", "inptu:", "defs.yaml:6: feature 'weight_z': unknown key 'inptu'. Did you mean 'input'?"),
        (
            "description",
            "descripton",
            "defs.yaml:7: feature 'weight_z': unknown key 'descripton'. Did you mean 'description'?",
        ),
        ("standardize", "standardise", "defs.yaml:5: feature 'weight_z': "),
        ("training_sets", "training_set", "defs.yaml:8: unknown key 'training_set'. Did you mean 'training_sets'?"),
        ("test:", "tets:", "defs.yaml:9: set 'light': unknown key 'split.tets'. Did you mean 'test'?"),
        ("path:", "pth:", "defs.yaml:2: source 'cars': unknown key 'pth'. Did you mean 'path'?"),
        ("    input: cars.weight\n", "", "defs.yaml:4: feature 'weight_z': `input` is required."),
        ("description: Größe", "input: again", "defs.yaml:7: duplicate key 'input', first on line 6."),
        ("    input", "\tinput", "defs.yaml:6: not valid YAML: it is indented with a tab."),
        ("2026-11-01", "soon", "defs.yaml:9: set 'light': `split.test`: 'soon' is neither a share"),
        ("2026-11-01", "2026-13-01", "defs.yaml: not valid YAML: month must be in 1..12"),
        ("method: time", "method: random", "defs.yaml:9: set 'light': `split`: a random split takes shares"),
        ("weight_z:", "weight z:", "defs.yaml:4: feature 'weight z': a name is"),
    ],
)
def test_a_mistake_is_given_with_its_file_and_line(tmp_path, old, new, message):
    assert refusal(tmp_path, CLEAN.replace(old, new)).startswith(message)


def test_another_encoding_is_refused_with_the_remedy(tmp_path):
    assert "Save it as UTF-8" in refusal(tmp_path, CLEAN.encode("cp1252"))


def test_anchors_and_merges_share_settings(tmp_path):
    text = "features:\n  a: &base {transform: log, input: t.x, offset: 1}\n  b: {<<: *base, input: t.y}\n"
    assert loaded(tmp_path, text)[1][2] == {"transform": "log", "input": "t.y", "offset": 1}


def test_python_objects_equal_their_yaml(tmp_path):
    objects = [
        Source("cars", path=tmp_path / "cars.csv", nulls=["NO", "on"]),
        Feature("weight_z", transform="standardize", input="cars.weight", description="Größe"),
        TrainingSet("light", source="cars", features=["weight_z"], split={"method": "time", "test": "2026-11-01"}),
    ]
    assert [(each.kind, each.name, each.settings, each.about) for each in objects] == loaded(tmp_path, CLEAN)


def test_a_name_defined_in_two_files_is_refused(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.yaml").write_text(CLEAN)
    with pytest.raises(FeatureStoreError, match=r"b\.yaml:2: source 'cars' is defined twice, first at .*a\.yaml:2"):
        load(tmp_path)


def test_input_past_each_limit_is_refused(tmp_path):
    doubling = "".join(f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]\n" for n in range(1, 20))
    assert "once its aliases are expanded" in refusal(tmp_path, "k0: &k0 x\n" + doubling)
    assert "limit of 32 levels" in refusal(tmp_path, "a: " + "[" * 5_000)
    assert "limit of 32 levels" in refusal(tmp_path, "a: &a [*a]")
    assert "limit of 5,000,000 bytes" in refusal(tmp_path, "#" * (limits.DEFINITION_BYTES + 1))


PIECES = [
    *CLEAN.split(),
    *"{}[]:,-\n\t\"'&*!|>%?#",
    "  ",
    "null",
    "1e999",
    ".nan",
    "!!binary",
    "!!set",
    "<<",
    "\x00",
    "-1",
]


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 12), st.sampled_from(PIECES)), max_size=3))
def test_any_damaged_file_loads_or_gives_one_of_our_errors(edits):
    text = CLEAN
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    try:
        found = [each for document in parse_yaml(text.encode(), "f.yaml") for each in from_document(document, None)]
    except FeatureStoreError as error:
        assert str(error).startswith("f.yaml")
    else:
        assert all(each.kind in ("source", "feature", "set") for each in found)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.dates()
    | st.sampled_from(["t.x", "7d", "", "sum", "time"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["method", "by", "k", 1]), inner, max_size=2)
    ),
    max_leaves=4,
)
KEYS = [
    "input",
    "by",
    "window",
    "agg",
    "edges",
    "mapping",
    "value",
    "expr",
    "split",
    "drop",
    "resample",
    "checks",
    "tags",
]


@settings(max_examples=400)
@given(
    st.sampled_from(["aggregate", "bin", "map", "impute", "formula", None]),
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2),
)
def test_any_settings_make_a_definition_or_give_one_of_our_errors(transform, extra):
    try:
        if transform:
            made = Feature("f", **{"transform": transform, "input": "t.x", **extra})
        else:
            made = TrainingSet("f", **{"source": "t", "features": ["x"], **extra})
    except FeatureStoreError as error:
        assert "'f': " in str(error)
    else:
        assert type(made)("f", **made.settings).settings == made.settings
