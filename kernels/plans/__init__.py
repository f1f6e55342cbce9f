"""What a launch works out once for each signature, and the cache that keeps it."""
