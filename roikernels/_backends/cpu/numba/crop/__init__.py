"""Crops of a picture, resized and normalised in one pass."""
