"""The passes. Each computes a plan as data, then rewrites."""
