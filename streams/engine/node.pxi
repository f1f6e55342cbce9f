# The record of a task, and the lines that it waits in.

cdef long long last_id = 0


cdef inline long long take_id() noexcept:
    global last_id
    last_id += 1
    return last_id


cpdef long long next_id() noexcept:
    lock()
    cdef long long number = take_id()
    unlock()
    return number


cdef class Outcome:
    def __init__(self, Node node=None):
        self.node = node

    @classmethod
    def giving(cls, Outcome outcome not None, out):
        return outcome.with_outputs(cls, out)

    cdef Outcome with_outputs(self, kind, out):
        cdef Outcome made = <Outcome>new_instance(kind)
        made.node, made.inner, made.outputs = self.node, self, out
        return made

    @property
    def outcome(self):
        return self if self.inner is None else self.inner

    @property
    def out(self):
        return self.outputs

    def fail(self, failure):
        self.failure = failure

    def take(self):
        cdef Outcome outcome = self if self.inner is None else self.inner
        if outcome.failure is not None:
            raise outcome.failure.retrieve()
        return outcome.value if self.outputs is None else self.outputs


cdef Node joined(Node first, Node node):
    """Put a task at the back of the line that begins with `first`. Returns the line's first."""
    if first is None:
        node.ahead = node.behind = node
        return node
    node.ahead, node.behind = first.ahead, first
    first.ahead.behind = node
    first.ahead = node
    return first


cdef Node left(Node first, Node node):
    """Take a task out of the line that begins with `first`. Returns the line's first."""
    cdef Node ahead = node.ahead, behind = node.behind
    ahead.behind, behind.ahead = behind, ahead
    node.ahead = node.behind = None
    if first is not node:
        return first
    return None if behind is node else behind


@cython.final
cdef class Gate:
    def __cinit__(self, capacity):
        self.capacity, self.holding = clamped(capacity), {}

    def __reduce__(self):
        return Gate, (self.capacity,)

    def holds(self, Node node):
        return node in self.holding

    def is_full(self):
        return len(self.holding) >= self.capacity

    def holders(self):
        return list(self.holding.copy())

    cdef bint admit(self, Node node) noexcept:
        """Under the mutex. Whether the task has a place now."""
        if len(self.holding) < self.capacity:
            self.holding[node] = None
            return True
        return node in self.holding

    cdef Node release(self, Node node):
        """Give the task's place, if it has one, to the first in line. Returns that task."""
        lock()
        self.holding.pop(node, None)
        cdef Node successor = self.waiters
        if successor is not None and self.admit(successor):
            successor.wait_at(None)
        else:
            successor = None
        unlock()
        return successor


cdef Node node_for(work):
    """The record that is to run a `Work`, or else the record that is given."""
    if isinstance(work, Node):
        return work
    cdef Node node = Node.__new__(Node)
    node.strategy, node.first_label, node.nbytes = work, work.label, clamped(work.nbytes)
    node.kind, node.placement, node.exempt = work.kind, work.placement, work.exempt
    node.reads, node.writes, node.inputs = tuple(work.reads), tuple(work.writes), tuple(work.inputs)
    node.gates, node.executor = tuple(work.gates), work.executor
    node.is_marker = work.kind >= Kind.RECORD
    return node


cdef class Node(User):
    def __cinit__(self):
        self.stage, self.started, self.ended = QUEUED, NO_TIME, NO_TIME
        self.reads = self.writes = self.inputs = self.gates = ()

    # What a subclass replaces, if it has no `Work`.

    cdef run(self):
        return self.strategy.run(self)

    cdef void release(self) noexcept:
        """It has ended. Let go of the program's objects."""

    cdef describe(self):
        return self.first_label

    cpdef call(self):
        context = self.context
        if context is None:
            return self.run()
        PyContext_Enter(context)
        try:
            return self.run()
        finally:
            PyContext_Exit(context)

    # Where it stands.

    @property
    def engine(self):
        return self.lane.engine

    @property
    def track(self):
        return self.lane.track

    @property
    def label(self):
        return self.describe()

    @property
    def state(self):
        return STATES[<int>self.stage]

    @property
    def ending(self):
        return STATES[<int>self.bound_for]

    @property
    def dropped(self):
        return self.is_dropped()

    @property
    def work(self):
        lock()
        work = self.strategy
        unlock()
        return work

    @property
    def outcome(self):
        lock()
        outcome = self.receiver
        unlock()
        return outcome

    @property
    def on_thread(self):
        if self.stage == SUSPENDED:
            work = self.work
            return work is not None and work.blocks()
        return self.stage in (RUNNING, ISSUED) and not self.is_dropped()

    @property
    def may_wait(self):
        return self.pending > 0 or (self.lane.serial and self.previous is not None)

    def needs(self):
        lock()
        inputs, reads, writes = self.inputs, self.reads, self.writes
        unlock()
        return inputs, reads, writes

    def neighbours(self):
        lock()
        previous, following = (self.previous, self.next) if self.lane.serial else (None, None)
        unlock()
        return previous, following

    def blocked_by(self):
        lock()
        blocker = self.blocker
        unlock()
        return blocker

    def waits_for(self):
        lock()
        deps = self.deps
        unlock()
        return [dep for dep in deps or () if matters_to(self, dep)]

    def __str__(self):
        return f"{self.label.name!r} on stream {self.lane.track.name!r}"

    cdef bint is_dropped(self) noexcept:
        return self.stage == DROPPED or self.bound_for == DISCARDED

    cpdef bint is_over(self, bint or_dropped) noexcept:
        return self.done or (or_dropped and self.is_dropped()) or self.lane.engine.abandoned

    cdef bint is_spent(self) except -1:
        if not self.done:
            return False
        for observer in self.lane.engine.observers:
            if (<Observer>observer).remembers(self):
                return False
        return True

    cdef bint may_skip(self) except -1:
        """False if no failure or cancellation can have reached it."""
        if (
            self.stage == DROPPED
            or self.lane.fork is not None
            or self.lane.engine.fault is not None
        ):
            return True
        for source in self.inputs:
            if (<Outcome>source).failure is not None:
                return True
        return are_marked(self.reads) or are_marked(self.writes)

    # For the thread that has it in hand.

    def tell(self):
        if self.detail is None:
            self.detail = Detail()
        return self.detail

    def hand_over(self, work):
        lock()
        self.strategy = work
        unlock()

    def conclude(self, failure, int ending):
        self.is_excused = failure is not None and failure.excused is not None
        self.failure, self.bound_for = failure, <Stage>ending
        if self.receiver is not None:
            self.receiver.failure = failure

    # Callbacks, on the loop's thread.

    cpdef watch(self, callback, bint or_dropped=False):
        cdef dict callbacks = {} if self.callbacks is None else self.callbacks
        callbacks[callback] = or_dropped
        lock()
        self.callbacks = callbacks
        cdef bint is_due = self.is_over(or_dropped)
        if is_due:
            self.lane.engine.bridge.add(self)
        unlock()
        if is_due:
            self.lane.engine.bridge.ring()
            raise_held()

    def unwatch(self, callback):
        if self.callbacks is not None:
            self.callbacks.pop(callback, None)

    cpdef fire(self):
        if self.callbacks:
            for callback in list(self.callbacks):
                or_dropped = self.callbacks.get(callback)
                if or_dropped is not None and self.is_over(or_dropped):
                    callback()
                    self.callbacks.pop(callback, None)  # Only now, lest Ctrl-C lose the call.

    def __call__(self):
        """As an entry of the loop's inbox."""
        self.fire()

    # The rest is under the mutex.

    cdef bint has_turn(self) noexcept:
        """Whether only its dependencies and its gates could keep it from starting."""
        if self.runner or self.stage > DROPPED or not self.in_lane:
            return False
        return self.lane.turn is self or not self.lane.serial

    cdef Node dependency(self):
        """A task that must end, or be issued, before this one can start."""
        cdef Node dep
        cdef Py_ssize_t at
        while self.pending and not matters_to(self, <Node>self.deps[self.pending - 1]):
            self.pending -= 1  # So that each is passed once, however often this is asked.
        for at in reversed(range(self.pending)):
            dep = <Node>self.deps[at]
            if matters_to(self, dep):
                if not (
                    self.issuable and dep.stage == ISSUED and dep.lane.engine is self.lane.engine
                ):
                    return dep
        return self.previous if self.lane.serial and not self.issuable else None

    cdef bint can_start(self) noexcept:
        """If only something else keeps it from starting, it joins the line there."""
        if not self.has_turn():
            return False
        blocker = self.dependency()
        if blocker is None and self.stage == QUEUED:
            for gate in self.gates:
                if not (<Gate>gate).admit(self):
                    blocker = gate
                    break
        self.wait_at(blocker)
        return blocker is None

    cdef void wait_at(self, blocker) noexcept:
        """Leave the line that it is in, and join that of a task or a gate, unless that is None."""
        old = self.blocker
        if blocker is old:
            return
        if type(old) is Gate:
            (<Gate>old).waiters = left((<Gate>old).waiters, self)
        elif old is not None:
            (<Node>old).waiters = left((<Node>old).waiters, self)
        if type(blocker) is Gate:
            (<Gate>blocker).waiters = joined((<Gate>blocker).waiters, self)
        elif blocker is not None:
            (<Node>blocker).waiters = joined((<Node>blocker).waiters, self)
        self.blocker = blocker


cdef inline bint matters_to(Node node, Node dep) noexcept:
    """A device that is closing no longer waits for what it has no way to end."""
    cdef Scheduler engine = node.lane.engine
    if dep.done:
        return False
    return not (engine.closing and (dep.lane.engine is not engine or dep.kind is HOLD))


cdef inline bint are_marked(tuple regions) except -1:
    for region in regions:
        if (<Region>region).marks:
            return True
    return False
