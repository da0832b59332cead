"""RoIAlign on one or several maps, and Precise RoI Pooling."""
