"""NumPy's inner loops, called from the native core.

`machine` runs them, and `lookup` finds the loop of a ufunc. `walks` lays loops over arrays for a
graph's steps, and `direct` does so for an eager launch. `tiles` cuts large work into blocks.
"""
