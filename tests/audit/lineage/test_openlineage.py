import json

import pytest
from openlineage.client import event_v2, facet_v2
from openlineage.client.serde import Serde

FACETS = {
    "version": facet_v2.dataset_version_dataset.DatasetVersionDatasetFacet,
    "schema": facet_v2.schema_dataset.SchemaDatasetFacet,
    "columnLineage": facet_v2.column_lineage_dataset.ColumnLineageDatasetFacet,
    "outputStatistics": facet_v2.output_statistics_output_dataset.OutputStatisticsOutputDatasetFacet,
}


@pytest.fixture
def events(store, shop, cli):
    store.build("t")
    return json.loads(cli("lineage", "t", "--format", "openlineage").stdout)


def test_each_column_lists_the_raw_columns_behind_it(events):
    fields = events[1]["outputs"][0]["facets"]["columnLineage"]["fields"]
    uses = {
        name: {
            (read["name"], read["field"], how["subtype"])
            for read in field["inputFields"]
            for how in read["transformations"]
        }
        for name, field in fields.items()
    }
    assert uses["price"] == {("sources.rows", "price", "IDENTITY")}
    assert uses["price_z"] == {("sources.rows", "price", "TRANSFORMATION")}
    assert uses["both"] == {
        ("sources.rows", "price", "TRANSFORMATION"),
        ("sources.people", "age", "TRANSFORMATION"),
        ("sources.visits", "minutes", "AGGREGATION"),
        ("sources.visits", "page", "FILTER"),
        *(("sources.visits", name, "JOIN") for name in ("visitor", "seen")),
        *(("sources.rows", name, "JOIN") for name in ("who", "at")),
        ("sources.people", "who", "JOIN"),
    }


def test_the_classes_generated_from_the_specification_accept_the_events_and_write_the_same(events):
    """They refuse unknown and missing fields, and check ids, times and URIs."""
    assert [event["eventType"] for event in events] == ["START", "COMPLETE"]
    for event in events:
        official = event_v2.RunEvent(
            eventType=event_v2.RunState(event["eventType"]),
            eventTime=event["eventTime"],
            producer=event["producer"],
            run=event_v2.Run(**event["run"]),
            job=event_v2.Job(**event["job"]),
            inputs=[dataset(event_v2.InputDataset, each) for each in event["inputs"]],
            outputs=[dataset(event_v2.OutputDataset, each) for each in event.get("outputs", [])],
        )
        assert without_empties(json.loads(Serde.to_json(official))) == event


def test_a_set_with_no_build_has_no_events(shop, cli):
    assert "Build a set first" in cli("lineage", "t", "--format", "openlineage", code=1).stderr


def dataset(kind, given):
    facets = {
        group: {k: facet(k, v) for k, v in given[group].items()} for group in given.keys() - {"namespace", "name"}
    }
    return kind(**given | facets)


def facet(name, given):
    values, lineage = {key: value for key, value in given.items() if key[0] != "_"}, facet_v2.column_lineage_dataset
    if name == "schema":
        values["fields"] = [facet_v2.schema_dataset.SchemaDatasetFacetFields(**each) for each in values["fields"]]
    elif name == "columnLineage":

        def field(read):
            hows = [lineage.Transformation(**how) for how in read["transformations"]]
            return lineage.InputField(**read | {"transformations": hows})

        values["fields"] = {k: lineage.Fields([*map(field, v["inputFields"])]) for k, v in values["fields"].items()}
    return FACETS[name](**values, producer=given["_producer"])


def without_empties(value):
    if isinstance(value, dict):
        return {key: without_empties(item) for key, item in value.items() if item not in ([], {})}
    return [without_empties(item) for item in value] if isinstance(value, list) else value
