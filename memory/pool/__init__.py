"""The caching, stream-ordered memory pool."""
