"""Micro-kernels: compiled steps on one strip or tile of rows, from which passes are built."""
