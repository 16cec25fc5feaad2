"""Primitives on `linalg.generic` that keep its meaning. Passes decide where to use them."""
