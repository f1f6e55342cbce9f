"""What carries collectives between ranks: this process's memory, MPI, or `torch.distributed`."""
