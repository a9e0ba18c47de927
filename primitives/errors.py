"""Errors of the norm functions, other than those raised when a key is built."""


class UnsupportedError(NotImplementedError):
    """The request is valid, but no kernel can run it."""


class DeviceError(RuntimeError):
    """The GPU, its driver or its compiler is missing or failed."""
