"""Lowers a `NormDesc` to a kernel's argument table and index layout."""
