"""Runs Python code through the matcher: records it, checks the rewrite, and guards its reuse."""
