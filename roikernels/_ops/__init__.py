"""The public functions, one file per family: check, describe, dispatch."""
