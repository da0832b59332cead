"""This folder holds the public functions and each operator's record, one file per family."""
