"""The commands `terrace` and `terrace-opt`."""
