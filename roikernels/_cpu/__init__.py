"""The two CPU back ends, and what they share."""
