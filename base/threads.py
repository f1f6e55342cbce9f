"""Starting a thread from one that Ctrl-C may interrupt."""

import _thread
import threading


def start(thread: threading.Thread) -> None:
    """`thread.start()`. If this is interrupted, the thread either starts whole or not at all.

    `Thread.start` takes locks in Python code. An interrupt there can leave one taken, so that the
    new thread hangs. So the main thread has a bare one make the call.
    """
    if threading.get_ident() != threading.main_thread().ident:
        thread.start()
        return
    errors: list[BaseException] = []
    (over := threading.Lock()).acquire()

    def launch() -> None:
        try:
            thread.start()
        except BaseException as error:
            errors.append(error)
        over.release()

    _thread.start_new_thread(launch, ())
    over.acquire()
    if errors:
        raise errors.pop()
