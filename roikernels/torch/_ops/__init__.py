"""Registers the operators with PyTorch, with their shapes and derivatives."""
