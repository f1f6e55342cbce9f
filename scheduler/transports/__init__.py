"""What carries collectives between ranks: this process's memory, or MPI."""
