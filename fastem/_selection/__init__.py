"""Choosing among mixtures: fits of many sizes and types on the same rows, and their criteria."""
