"""Graphs: a function of buffers, recorded once, optimised, and replayed as one task.

`recorder` turns a call into a `program`, `passes` rewrite that, and `recording` holds the outcome
in the form that `replay` runs.
"""
