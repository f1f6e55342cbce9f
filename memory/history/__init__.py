"""Who last touched which bytes, for the cases that the native core leaves to Python."""
