"""The CUDA back end: its runtime, and a folder for each engine."""
