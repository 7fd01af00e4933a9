"""`discover`: a search for the features that help a set's model.

`reach` finds the columns and events that the set's rows reach by keys. `candidates` makes definitions of them, which
`trials` computes in a draft. `search` chooses among those and tests the choice, and `proposal` writes it down.
"""
