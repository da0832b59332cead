"""The maximum of each bin of a box."""
