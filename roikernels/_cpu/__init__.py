"""This folder drives the NumPy and Numba back ends, which share all but their inner loops."""
