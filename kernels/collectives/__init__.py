"""Collectives: kernels in which several ranks take part."""
