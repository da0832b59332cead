"""This is the CUDA back end. It has a file for each engine, and imports CuPy at first use."""
