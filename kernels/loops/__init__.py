"""NumPy's inner loops, called from compiled code.

`machine` runs them, and exists only in a compiled build. `resolving` finds the loop of a ufunc,
`walks` lays loops over arrays for a graph's steps, and `direct` does so for an eager launch.
"""
