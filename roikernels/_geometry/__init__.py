"""Boxes to taps, matrices and ranges, in NumPy, for both CPU back ends."""
