"""The timeline that every reader fills, and what is worked out from it."""
