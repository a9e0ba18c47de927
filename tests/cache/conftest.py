from cache.fixtures import cache, copied_package, directory, primkey  # noqa: F401
