"""Measures candidate launch configurations on a GPU."""
