import pytest

from featurestore import FeatureStore
from tests.audit.test_erase import ANN, FEATURES, SET, payments
from tests.audit.traces import traces

pytestmark = pytest.mark.slow


def test_spark_leaves_out_erased_rows_as_the_local_engine_does(spark, store, define):
    source = SET["sources"]["rows"] | {"id": "amount", "checks": {"amount": {"not_null": True, "unique": True}}}
    define(payments(), {"spent": FEATURES["spent"]}, **SET | {"sources": {"rows": source}})
    store.erase("rows", ANN)
    distributed = FeatureStore(store.path, spark=spark).fetch("t")
    assert distributed.result.row_changes["erased"] == -10
    assert distributed.to_arrow().to_pydict() == store.fetch("t").to_arrow().to_pydict()
    assert traces(store.path, ANN) == []
