"""This folder gives Numba explicit vectors, with their arithmetic, loads and stores."""
