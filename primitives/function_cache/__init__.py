"""`fingerprint`, `cached` and `njit`, which users import from `primkey.primitives.cache`."""
