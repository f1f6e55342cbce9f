# The one way in which an async task waits for a device's task.


@cython.final
cdef class Wait:
    def __cinit__(
        self,
        Node node not None,
        bint or_dropped=False,
        bint takes_outcome=False,
        bint shielded=False,
    ):
        self.node, self.or_dropped = node, or_dropped
        self.takes_outcome, self.shielded = takes_outcome, shielded

    def __enter__(self):
        cdef Scheduler engine = self.node.lane.engine
        if thread_id() != engine.submitter:
            engine.refuse_other_thread()
        self.bridge = engine.bridge
        self.traced_since = engine.await_begins() if engine.traced else NO_TIME
        self.began = NO_TIME
        if may_be_quick(self.node):
            self.began = clock()
            if is_in_quick_streak(engine) and not self.node.done:
                poll_for_worker(engine)
        awaitable = self.begin()
        if self.takes_outcome and engine.root.awaited is not None:
            self.awaited = engine.root.awaited
            self.awaited[self.node] = self.awaited.get(self.node, 0) + 1
        return awaitable

    cdef begin(self):
        cdef Node node = self.node
        cdef Scheduler engine = node.lane.engine
        if node.is_over(self.or_dropped):
            if not engine.is_open:
                self.bridge = current_bridge()
            return None if self.shielded else self.bridge.checkpoint()
        flag = None if engine.halted else self.bridge.flag_if_current()
        if flag is None:
            engine.check_submitter()
            raise UsageError(f"{node} can be awaited only in the event loop of its device.")
        body = None if self.shielded else get_value(body_variable)
        guard = None if body is None else body.awaiting(node)
        self.callback = flag.set
        node.watch(self.callback, self.or_dropped)
        if self.shielded:
            return self.bridge.wait_shielded(flag)
        return flag.wait() if guard is None else guard.wait(flag)

    def __exit__(self, kind, error, traceback):
        cdef Node node = self.node
        cdef Scheduler engine = node.lane.engine
        if self.began != NO_TIME:
            note_wait(engine, node, self.began)
        else:
            engine.quick_waits = 0
        try:
            if kind is None:  # The callbacks of the task, and of those before it, come first.
                self.bridge.drain()
                if node.callbacks:
                    self.bridge.call_as_posted(node)
                for observer in engine.observers:
                    (<Observer>observer).seen(node)
                if self.traced_since != NO_TIME:
                    engine.await_ends(self.traced_since)
        finally:
            if node.callbacks:
                node.callbacks.pop(self.callback, None)
            if self.awaited is not None:
                others = self.awaited.pop(node, 1) - 1
                if others:
                    self.awaited[node] = others
