"""Point-in-time joins: what a source held for each row's key at the row's time.

Events and rows are hashed by key into buckets that fit the processor's cache. Each bucket of events is sorted once
(`events`) and kept (`cache`). `read` sends each bucket's rows through the `kernel`, which does no I/O.
"""
