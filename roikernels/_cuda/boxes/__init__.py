"""Boxes on a GPU: their dense form, and the lists of those that reach each tile."""
