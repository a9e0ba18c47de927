"""Finds and describes everything on which a function's result depends, without running it."""
