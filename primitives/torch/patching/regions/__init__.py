"""Finds the statements around a norm call in a method's source, and outlines them as a region.

The source only proposes a region. `matching.specialize_function` decides what it computes, and
whenever that declines, the original statements run. A wrong guess here thus costs only a fusion.
"""
