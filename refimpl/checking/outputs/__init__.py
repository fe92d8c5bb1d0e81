"""`compare_outputs`: why a port with the right weights gives other outputs than its source.

`settings` and `padding` list what no weight records, each as an edit of the port. `measuring` runs
an edited port beside the source's outputs, `search` finds the edits that close the gap, and
`compare` puts that into a `report`.
"""
