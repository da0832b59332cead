"""Position-sensitive and deformable pooling."""
