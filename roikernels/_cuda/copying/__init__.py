"""Casts, odd strides, transpositions and zero fills."""
