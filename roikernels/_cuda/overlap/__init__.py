"""Overlaps and suppression."""
