"""The bridge to the event loop, and calls from other threads."""
