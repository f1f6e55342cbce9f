"""Calling a graph's function once, and taking down what it submits."""
