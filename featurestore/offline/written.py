"""Writing a stretch of a set's rows, and joining what several stretches wrote."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from featurestore.artifacts.files import Staging, StoredFile
from featurestore.backend import Progress
from featurestore.engine.workspace import OUT, Workspace
from featurestore.expr.nodes import Column
from featurestore.offline.writer import Group, write_columns, write_splits


@dataclass
class Written:
    splits: list[StoredFile]
    groups: list[Group]
    # By the id of each column of history, the rows that found nothing.
    found_nothing: Counter[str]

    @classmethod
    def joined(cls, stretches: Sequence[Self]) -> Self:
        whole, *rest = stretches
        for stretch in rest:
            whole.splits += stretch.splits
            whole.found_nothing.update(stretch.found_nothing)
            for group, more in zip(whole.groups, stretch.groups, strict=True):
                group.files += more.files
                group.nulls.update(more.nulls)
                group.introduced.update(more.introduced)
        return whole


def write_rows(
    columns: Mapping[str, Column], with_splits: bool, staging: Staging, progress: Progress, workspace: Workspace
) -> Written:
    splits = write_splits(workspace, staging) if with_splits else []
    groups, members = write_columns(columns, workspace, staging, progress), workspace.splits != OUT
    counts = {id: int(np.count_nonzero(empty & members)) for id, empty in workspace.found_nothing.items()}
    return Written(splits, groups, Counter(counts))
