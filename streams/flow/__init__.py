"""Many calls at once: `map`, `iterate` and `batched`."""
