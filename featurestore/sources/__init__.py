"""Files, frames, queries and requests, read as typed values.

`snapshots` and `new_rows` are the two ways in. Each step of theirs has its modules:

    Find     `finding` lists a source's files, with `lakes` for Delta and Iceberg. `origins` hashes and watches them.
    Open     `formats` opens anything as one of `tables`: `delimited` text and `workbooks`, which have `headers`,
             `json_lines`, `parquet`, `frames`, `queries`, and `packs` of many small files.
    Decide   `facts` looks at every value, and `inference` turns what it saw into a rule for each column.
    Read     `values` says what one value means under a rule. `columns` reads many at once, and `fields` a caller's.
    Store    `copies` reads a table into one of the Parquet files that are `stored`, without the `erased` keys.
"""
