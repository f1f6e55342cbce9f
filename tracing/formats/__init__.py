"""Trace files: our own Chrome JSON, and other profilers' dialects of it."""
