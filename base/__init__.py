"""Error types and source locations."""
