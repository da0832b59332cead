"""What the box engines share: the loops over boxes, forward and backward."""
