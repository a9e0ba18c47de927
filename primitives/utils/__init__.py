"""Helpers that depend on no other package: integer math, escaping, function generation."""
