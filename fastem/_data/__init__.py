"""Validation of what users pass, and its packing into the form that kernels read."""
