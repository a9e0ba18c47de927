"""Traces host code on symbolic sizes into guarded programs, which a native interpreter runs.

Validation and planning are ordinary Python functions of integers. Run once on `SymInt`s, they leave
a straight-line program with a guard for each branch taken. That program then serves every call
whose arguments pass the guards, without running Python.
"""
