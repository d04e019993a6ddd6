"""Passes: each takes micro-kernels over all the rows, and has a Python function to launch it."""
