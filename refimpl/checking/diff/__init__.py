"""`diff` in the order in which it works.

`entries` reads the two sets. If their layouts differ, `across_layouts` converts one, and tries the
`mistakes` that converters make. `pairing` finds which array is which. `transforms` and
`rearrangements` find how one array was made from another, and `initial_values` whether it is new.
`diagnosis` weighs those findings across all arrays, and `causes` and `report` put them in words.
"""
