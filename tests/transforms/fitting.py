from types import SimpleNamespace

from featurestore.build.contract import Trial, engine_rows, scratch_resources


def fit_transform(transform, data, *, label=None, train=None):
    """Fit on the rows that `train` marks, by default all, and apply to every row. A single column is `value`."""
    with scratch_resources() as resources:
        trial = Trial(transform, engine_rows(data, train), label, resources)
        params = trial.fit()
        columns = trial.apply(params)
        return SimpleNamespace(params=params, columns=columns, inverted=trial.invert(params, columns))
