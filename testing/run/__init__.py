"""One run of a program under a schedule."""
