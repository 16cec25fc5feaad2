"""Upstream's ops, one module a dialect. They say what an op is, never how to transform it."""
