"""What runs a device's tasks: threads, the simulator or PyTorch."""
