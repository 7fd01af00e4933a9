"""Point-in-time joins: what a source held for each row's key at the row's time.

Events and rows are hashed by key into buckets that fit the processor's cache. Each bucket of events is sorted once
(`events`) and kept (`cache`), with the time at which each state is replaced (`revisions`). Files that are `appended`
later are merged with that copy. `read` is the way in. Each `join` sends a bucket's rows through the `kernel`, which
does no I/O: it turns the rules of `timing` into the `spans` of events that each row sees, and reduces those to
`aggregates`.
"""
