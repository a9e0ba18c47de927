from cache.fixtures import cache, copied_package, directory  # noqa: F401
