"""Graphs: a function of buffers, recorded once, optimised, and replayed as one task.

`record` turns a call into a `program`, `passes` rewrite that, and `replay` runs the outcome. What
they do for every step, of which there may be a million, is in the native `core`.
"""
