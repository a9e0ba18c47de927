"""Selects a kernel variant and launch configuration. Planning needs no GPU and no compiler.

`candidates` lists the plans of the kernel families in `family_planners`, and `cost_model` ranks
them by estimated time.
"""
