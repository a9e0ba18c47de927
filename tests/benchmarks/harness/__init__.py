"""Times primkey against its peers and against the floor, a plain copy of the same bytes.

A suite is a function that yields cases, listed in `suites.SUITES`. A peer is a function that
returns its implementations of a case, listed in `measure.PEERS`.
"""
