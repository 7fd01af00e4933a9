"""Features as models take them: a pandas frame with names that every library accepts, and text as categories.

A build's own table keeps the exact names and the plain text. So do Arrow tables, Polars frames and files.
"""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from featurestore import limits

# By feature, the values that it has in the train rows, in sorted order. Free text has none.
Levels = Mapping[str, Sequence[str]]

# LightGBM refuses the punctuation of JSON, and XGBoost refuses brackets and `<`. A line break spoils a saved model.
_REFUSED = re.compile(r'[\[\]{}":,\x00-\x1f]')
# Up to so many values are categories even if none repeats.
_FEW_LEVELS = 100


def model_names(features: Iterable[str]) -> dict[str, str]:
    """The name that a model knows each feature by. It is the feature's own, unless a library would refuse that."""

    def in_lightgbm(name: str) -> str:
        return name.replace(" ", "_")

    wanted = {name: _REFUSED.sub("_", name.replace("<", "lt_")) for name in features}
    taken: set[str] = set()
    # A name that needs no change has the first claim to its spelling.
    for name in sorted(wanted, key=lambda name: (wanted[name] != name, " " in name)):
        stem, numbers = wanted[name], count(2)
        while in_lightgbm(wanted[name]) in taken:
            wanted[name] = f"{stem}_{next(numbers)}"
        taken.add(in_lightgbm(wanted[name]))
    return wanted


def find_levels(train: Iterable[pa.Table | pa.RecordBatch]) -> Levels:
    """The levels of each column of text in some batches of train rows.

    A column is free text, and has no levels, if it has very many values or if most of them occur once. As a category it
    would be missing in nearly every new row.
    """
    seen: dict[str, pa.Array] = {}
    known: dict[str, int] = {}
    for batch in train:
        for name, column in zip(batch.column_names, batch.columns, strict=True):
            kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
            if pa.types.is_string(kind) and len(seen.get(name, ())) <= limits.CATEGORY_LEVELS:
                values = pc.unique(column).cast(pa.string()).drop_null()
                seen[name] = pc.unique(pa.concat_arrays([seen[name], values])) if name in seen else values
                known[name] = known.get(name, 0) + len(column) - column.null_count
    most = {name: min(max(rows // 2, _FEW_LEVELS), limits.CATEGORY_LEVELS) for name, rows in known.items()}
    return {name: values.sort().to_pylist() for name, values in seen.items() if 0 < len(values) <= most[name]}


def for_models(frame: Any, names: Mapping[str, str], levels: Levels) -> Any:
    """A pandas `frame` under the `model_names`, with categories in place of text. Any other kind stays as it is.

    A value that is not among its column's `levels` becomes missing, which is how every library takes it.
    """
    if not (pd := sys.modules.get("pandas")) or not isinstance(frame, pd.DataFrame):
        return frame
    for name, values in levels.items():
        categories = pd.Index(values, dtype="str")
        frame[name] = pd.Categorical.from_codes(categories.get_indexer(frame[name]), categories)
    changed = {name: new for name, new in names.items() if new != name}
    return frame.rename(columns=changed) if changed else frame
