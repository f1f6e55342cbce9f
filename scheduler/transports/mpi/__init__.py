"""Ranks as the processes of an MPI job.

Only MPI's nonblocking sends and receives are used. Its own collectives can't be called off, must be
issued in one order, lack half floats, and leave the order of a reduction to the library.
"""
