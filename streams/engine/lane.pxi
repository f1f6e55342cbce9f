# A stream's or a queue's unfinished tasks, as a list that is linked through the tasks themselves.


@cython.final
cdef class Lane(Strand):
    def __init__(
        self,
        Scheduler engine not None,
        track,
        priority=0,
        *,
        bint serial=True,
        slots=None,
        Executor executor=None,
        fork=None,
    ):
        self.engine, self.track, self.priority = engine, track, clamped(priority)
        self.serial, self.fork, self.watchers = serial, fork, []
        self.executor = engine.executor if executor is None else executor
        if slots is not None:
            self.slots = Gate(slots)
            self.own_gates = (self.slots,)

    def first(self):
        lock()
        node = self.turn
        unlock()
        return node

    def last(self):
        lock()
        node = self.newest
        unlock()
        return node

    def unfinished(self, most=None):
        cdef Py_ssize_t limit = LARGEST if most is None else most
        cdef list found = []
        lock()
        cdef Node node = self.oldest
        while node is not None and len(found) < limit:
            found.append(node)
            node = node.next
        unlock()
        return found

    def dependent_tasks(self, Py_ssize_t most):
        cdef list found = []
        lock()
        cdef Node node = self.first_dependent
        while node is not None and len(found) < most:
            found.append(node)
            node = node.next_dependent
        unlock()
        return found

    def figures(self):
        lock()
        cdef Tally tally = self.tally
        cdef long long unfinished = self.tasks - tally.dropped
        oldest = self.oldest
        unlock()
        candidates = self.slots.holders() if self.slots is not None else [oldest] if oldest else []
        running = min(unfinished, sum([is_running(node) for node in candidates]))
        return (
            *(unfinished - running, running),
            *(tally.succeeded, tally.failed, tally.cancelled + tally.dropped),
            *(tally.wait_ns / 1e9, tally.run_ns / 1e9),
        )

    cdef bint is_full(self) noexcept:
        """A task that has one of the slots is as good as started."""
        lock()
        cdef long long pending = self.tasks - self.tally.dropped - len(self.slots.holding)
        unlock()
        return pending >= self.max_pending

    # The rest is under the mutex.

    cdef void append(self, Node node) noexcept:
        cdef Scheduler engine = self.engine
        node.in_lane, node.previous = True, self.newest
        if self.newest is None:
            self.oldest = node
        else:
            self.newest.next = node
        self.newest, self.latest = node, max(self.latest, node.id)
        if self.serial and self.turn is None:
            self.turn = node
        if self.serial and node.deps is not None:
            if self.last_dependent is None:
                self.first_dependent = node
            else:
                self.last_dependent.next_dependent = node
            self.last_dependent = node
        if node.counted:
            self.tasks += 1
            self.nbytes += node.nbytes
            engine.unfinished_count += 1
        if engine.last_busy is not self:  # The busy lanes are in the order of their latest tasks.
            self.leave_busy()
            self.earlier = engine.last_busy
            if self.earlier is not None:
                self.earlier.later = self
            engine.last_busy = self

    cdef void pass_turn(self, Node node) noexcept:
        """The task has ended or been issued."""
        node.runner = 0
        if self.turn is node:
            self.turn = node.next
        if self.first_dependent is node:
            self.first_dependent, node.next_dependent = node.next_dependent, None
            if self.first_dependent is None:
                self.last_dependent = None

    cdef void remove(self, Node node) noexcept:
        self.pass_turn(node)
        if not node.in_lane:
            return
        if node.previous is None:
            self.oldest = node.next
        else:
            node.previous.next = node.next
        if node.next is None:
            self.newest = node.previous
        else:
            node.next.previous = node.previous
        node.in_lane, node.previous, node.next = False, None, None
        if node.counted:
            self.tasks -= 1
            self.nbytes -= node.nbytes
            self.engine.unfinished_count -= 1
            self.engine.endings[<int>node.stage] += 1
            self.count(node)
        if self.oldest is None:
            self.leave_busy()

    cdef void count(self, Node node) noexcept:
        cdef long long started = node.ended if node.started == NO_TIME else node.started
        self.tally.wait_ns += max(0, started - node.submitted)
        self.tally.run_ns += max(0, node.ended - started)
        self.tally.dropped -= node.stage == DISCARDED
        if node.stage == SUCCEEDED:
            self.tally.succeeded += 1
        elif node.is_excused or node.stage >= CANCELLED:
            self.tally.cancelled += 1
        else:
            self.tally.failed += 1

    cdef void leave_busy(self) noexcept:
        if self.earlier is not None:
            self.earlier.later = self.later
        if self.later is not None:
            self.later.earlier = self.earlier
        elif self.engine.last_busy is self:
            self.engine.last_busy = self.earlier
        self.earlier = self.later = None


cdef bint is_running(Node node) noexcept:
    return node.counted and node.started != NO_TIME and not (node.done or node.is_dropped())
