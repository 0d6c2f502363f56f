"""Text tables: CSV, other delimited formats, and whitespace-separated columns.

`lines` reads the file and splits it into cells, and `cells` classifies and parses them. `boundaries`
separates several tables. From the first rows, `layout` infers the delimiter and `header` the column names.
`ambiguities` rejects tables with two possible interpretations, and `table` converts the rows, of which
`blocks` parses the regular ones.
"""
