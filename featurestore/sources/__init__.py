"""Files, frames, queries and requests, read as typed values.

`values` says what one value means. `columns` reads many at once, and `fields` reads a caller's.
`facts` looks at every value of a source, and `inference` turns what it saw into a rule for each column.
`tables` is the form that each format is read into: `delimited`, `json_lines`, `workbooks`, `parquet` and `queries`.
`origins` finds a source's files, `copies` rewrites them, and `snapshots` and `new_rows` are the two ways in.
"""
