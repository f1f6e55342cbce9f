"""The one way to run an op's loops, eagerly or in a replay.

`lookup` finds NumPy's inner loops. `machine` lays them over arrays and runs lists of them, whole or
in tiles. `blocks` does the same with plain calls, for what has no loop, and `tiles` shares the
tiles of either kind among the workers.
"""
