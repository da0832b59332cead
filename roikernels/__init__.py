"""Region-of-interest and window pooling on NumPy and CuPy arrays, each with its backward."""

__version__ = "0.1.0"


class BoxWarning(UserWarning):
    """Boxes that can be pooled but are probably a mistake."""
