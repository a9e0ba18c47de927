"""Random problems on any device, checked against the reference implementation."""
