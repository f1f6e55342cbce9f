"""Event loops whose order and clock are in a run's hands."""
