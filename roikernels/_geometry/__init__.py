"""Each operator's geometry turns boxes into taps, matrices or ranges.

A formula that takes `xp` serves NumPy's arrays, Numba's scalars and PyTorch's tensors alike, and
`xp` holds the functions for those. Numba also passes the boxes' type as `real`, since a bare
constant would make it compute in float64. Where a `floor` or `ceil` follows, a quotient, or a
product that a sum takes, goes through `xp`, so that no compiler of graphs can round it otherwise.
"""
