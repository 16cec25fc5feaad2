"""Kernels as PTX, and programs that run them on a GPU or in a simulator."""
