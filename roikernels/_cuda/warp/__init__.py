"""Bilinear samples through a rotation or a homography."""
