"""Ranks as the processes of an MPI job. Only MPI's nonblocking sends and receives are used."""
