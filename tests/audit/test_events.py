def test_a_sets_trail_shows_when_each_version_was_published(store, define, cli):
    for columns in (["rows.x"], ["rows.x", "rows.w"]):
        define({"x": [1, 2], "w": [3, 4]}, features=columns)
        store.build("t")
        store.publish(store.build("t").build)

    def told(reference):
        return [(event["action"], event["version"]) for event in store.audit(reference)]

    assert told("t") == [("created", 1), ("published", 1), ("changed", 2), ("published", 2)]
    assert told("t@1") == [("created", 1), ("published", 1)]
    assert told("rows") == [("created", 1)]
    assert "published" in cli("audit", "t").stdout
