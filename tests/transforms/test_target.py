import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import TargetEncoder

from featurestore.build.contract import engine_rows
from featurestore.expr import DRAW


def reference(seen, rows, column, label, smoothing, kind):
    encoder = TargetEncoder(smooth=smoothing, target_type=kind)
    return encoder.fit(seen[[column]], seen[label]).transform(rows[[column]])


@pytest.mark.parametrize("smoothing", ["auto", 0, 7.5])
@pytest.mark.parametrize(
    ("column", "label", "kind"),
    [("bird", "year", "continuous"), ("sex", "species", "multiclass"), ("island", "size", "binary")],
)
def test_train_rows_learn_from_other_folds_and_the_rest_from_all(
    column, label, kind, smoothing, run, matches, penguins, train
):
    table = penguins.assign(size=np.where(penguins.mass > 4000, "large", "small"))
    folds = engine_rows(table, train)[DRAW.id].to_numpy() % 3
    expected = reference(table[train], table, column, label, smoothing, kind)
    for fold in range(3):
        own = folds == fold
        expected[own] = reference(table[train & ~own], table[own], column, label, smoothing, kind)
    matches(
        run("target_encode", table, column, label=label, smoothing=smoothing, folds=3, train=train).columns, expected
    )


@pytest.mark.parametrize("smoothing", ["auto", 0, 2])
def test_leave_one_out_matches_a_fit_without_the_row(smoothing, run, matches, penguins):
    table = penguins.dropna(subset="bill")[:24].reset_index(drop=True)
    table["nest"], train = table["sample"] % 9, table.index < 20
    seen = table[train]
    expected = [
        reference(seen.drop(row, errors="ignore"), table.loc[[row]], "nest", "bill", smoothing, "continuous")
        for row in table.index
    ]
    fitted = run("target_encode", table, "nest", label="bill", method="leave_one_out", smoothing=smoothing, train=train)
    matches(fitted.columns, expected)


def test_no_label_reaches_its_own_fold_even_in_the_last_digit(run, penguins):
    own = engine_rows(penguins, None)[DRAW.id].to_numpy() % 5 == 2
    first = penguins.assign(y=penguins.carbon.fillna(0))
    second = first.assign(y=first.y.mask(own, 1e9))
    before, after = (run("target_encode", table, "sex", label="y").columns[0].to_numpy() for table in (first, second))
    assert (before[own] == after[own]).all()
    assert (before[~own] != after[~own]).all()


def test_a_large_offset_in_the_label_does_not_disturb_the_smoothing(run, penguins):
    near, far = (
        run("target_encode", penguins.assign(y=penguins.year + offset), "sex", label="y").columns[0].to_numpy()
        for offset in (0, 10**9)
    )
    assert far - 10**9 == pytest.approx(near, abs=1e-5)


@pytest.mark.parametrize("method", ["cross_fit", "leave_one_out"])
def test_a_row_with_no_others_to_learn_from_gives_null(method, run):
    fitted = run(
        "target_encode", {"c": ["a", "a"], "y": [3.0, 9.0]}, "c", label="y", method=method, train=[True, False]
    )
    assert fitted.columns[0].to_pylist() == [None, 3]


def test_classes_gives_a_column_for_each_number(run):
    data = {"c": ["a", "a", "b", "a"], "y": [0, 1, 1, 0]}
    fitted = run("target_encode", data, "c", label="y", classes=True, smoothing=0, train=[True, True, True, False])
    assert fitted.columns.to_pylist()[-1] == {"0": 0.5, "1": 0.5}


def test_penguin_islands_give_the_published_figures(run, penguins):
    coded = penguins[["island"]].assign(y=pd.factorize(penguins.species, sort=True)[0])
    table = pd.concat([coded, pd.DataFrame({"island": ["Biscoe", "Dream", "Torgersen"]})])
    fitted = run("target_encode", table, "island", label="y", smoothing=0, train=table.y.notna())
    assert fitted.columns[0].to_pylist()[-3:] == pytest.approx([1.476190, 0.548387, 0], abs=1e-6)
