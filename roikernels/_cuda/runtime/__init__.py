"""Compiling, launching and replaying kernels."""
