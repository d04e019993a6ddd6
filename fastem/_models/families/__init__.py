"""Families of components other than the Gaussian, one to a file."""
