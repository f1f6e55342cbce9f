"""Ranks in separate processes, over any `Link` that can send and receive without waiting.

The libraries' own collectives can't be called off, must be issued in one order, and leave the order
of a reduction open. So the ranks first agree on each call here, and only then move its data.
"""
