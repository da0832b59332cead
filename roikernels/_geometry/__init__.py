"""This folder turns boxes into taps, matrices and ranges, with one file for each geometry."""
