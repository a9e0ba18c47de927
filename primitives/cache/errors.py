"""The cache's exceptions and warning."""


class CacheWarning(UserWarning):
    """The cache recovered from a storage error, at a cost in time."""


class CacheError(Exception):
    """The base of every error the cache raises."""


class CompileDisabledError(CacheError):
    """A key is not cached, and compilation is disabled."""


class BuildError(CacheError):
    """A build failed in another process: a concurrent builder or the compiler subprocess."""


class LoadError(CacheError):
    """Raised by a loader that cannot use a payload. A stored payload is then rebuilt, once."""


class FingerprintError(CacheError, TypeError):
    """A function reaches a value that cannot be fingerprinted. The message has the path to it."""


class BundleError(CacheError):
    """A bundle is corrupt or malformed, or does not have the expected SHA-256."""


class RemoteError(CacheError):
    """A transfer to or from a URL failed or timed out."""


class DamagedEntryError(CacheError):
    """Stored bytes are not an intact entry. The message completes "entry 9f3c21ab ..."."""


class NewerFormatError(CacheError):
    """An entry is intact, but in a later release's format. Worded like `DamagedEntryError`."""


class UntrustedError(CacheError):
    """Another user could have written a file or directory, so no code is loaded from it."""
