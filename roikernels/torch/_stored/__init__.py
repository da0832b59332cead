"""Lets programs that older releases saved load and run."""
