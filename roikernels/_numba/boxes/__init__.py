"""The RoI engines share these loops over boxes, forward and backward."""
