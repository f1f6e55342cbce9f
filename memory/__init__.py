"""Specs, layouts, buffers, the pool, and who last touched which bytes."""
