"""Plain functions that run elsewhere: in a queue's own processes, or on a caller's executor."""
