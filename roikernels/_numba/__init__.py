"""Numba compiles these engines' inner loops, which are written with explicit vectors.

Kernels allocate nothing and take flat arrays with steps in elements. Each computes a range of
work items whose outputs are disjoint, so that the number of threads cannot change a result.
"""
