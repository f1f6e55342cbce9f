"""Data-parallel training of a small character-level language model: `millstream demo`."""
