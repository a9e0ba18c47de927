"""The public norm functions: validation, forward and backward passes, prepared calls, autograd."""
