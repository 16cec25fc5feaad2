"""A program as bytes, for a saved file, a pickle and the cache. `docs/saved.md` has the format."""
