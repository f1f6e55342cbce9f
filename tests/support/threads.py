"""Threads, for tests of the explorer."""

import threading


def started(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread
