"""Kernels: definition, selection, plans, the built-in ops, collectives and graphs."""
