"""Files, frames, queries and requests, read as typed values.

`values` says what one value means. `columns` reads many at once, and `fields` reads a caller's.
`facts` looks at every value of a source, and `inference` turns what it saw into a rule for each column.
`tables` is the form that each format is read into: `delimited`, `json_lines`, `workbooks`, `parquet` and `queries`.
`packs` reads many small files as one table. `finding` lists a source's files, with `lakes` for Delta and Iceberg,
and `origins` hashes them and watches that they hold still. `copies` rewrites them, and `appends` finds the rows that
the store already holds. `snapshots` and `new_rows` are the two ways in.
"""
