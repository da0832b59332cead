"""Explicit vectors for Numba: their arithmetic, and their loads and stores."""
