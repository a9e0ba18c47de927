"""The matcher: finds norms in an ATen dataflow graph, and replaces each by one norm call."""
