"""`diff` in the order in which it works.

`entries` reads the two sets, and `pairing` finds which array is which. `transforms` and `layouts`
find how one array was made from another, and `initial_values` whether it was drawn anew.
`diagnosis` weighs those findings across all arrays, and `causes` and `report` put them in words.
"""
