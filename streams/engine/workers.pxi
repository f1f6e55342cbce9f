# The ready list, and the loop that each worker runs.
#
# Only one worker at a time is on its way to the ready tasks. When it takes one and leaves others,
# it rouses the next. So no task waits while a worker sleeps, and yet a burst of tiny tasks wakes
# one thread or two, rather than one for each.

# A worker that is draining small tasks holds the GIL, and the interpreter would take it away only
# after 5 ms, or never if they run no Python. It lets go this often instead, and then also gives way
# to a task of the same priority that has no worker.
cdef long long SLICE_NS = 400_000

cdef long long WAKE_UP_NS = 400  # Letting go of the GIL is this slow only if that wakes a thread.


cdef int offer_gil() except -1:
    """A thread that is woken needs some time to take the GIL, which would be wasted on none."""
    cdef long long began = clock(), ended
    with nogil:
        ended = clock()
    if HAS_GIL and ended - began > WAKE_UP_NS:
        sleep(0)
    return 0


cdef struct Entry:
    long long rank
    long long arrival
    PyObject *node  # A reference that the list owns.


cdef inline bint precedes(Entry *first, Entry *second) noexcept:
    if first.rank != second.rank:
        return first.rank < second.rank
    return first.arrival < second.arrival


@cython.final
cdef class ReadyList:
    """A heap of tasks, by rank and then by arrival. Under the mutex."""

    cdef Entry *entries
    cdef Py_ssize_t count, room
    cdef long long arrivals

    def __dealloc__(self):
        while self.count:
            self.pop()
        PyMem_RawFree(self.entries)

    cdef int push(self, Node node, long long rank) except -1:
        cdef Entry entry = Entry(rank, self.arrivals, <PyObject *>node)
        cdef Entry *grown
        cdef Py_ssize_t at = self.count
        if self.count == self.room:
            grown = <Entry *>PyMem_RawRealloc(self.entries, (2 * self.room + 16) * sizeof(Entry))
            if grown is NULL:
                raise MemoryError
            self.entries, self.room = grown, 2 * self.room + 16
        while at and precedes(&entry, &self.entries[(at - 1) >> 1]):
            self.entries[at] = self.entries[(at - 1) >> 1]
            at = (at - 1) >> 1
        self.entries[at] = entry
        Py_INCREF(node)
        self.count += 1
        self.arrivals += 1
        return 0

    cdef Node pop(self):
        cdef Node first = <Node>self.entries[0].node
        cdef Py_ssize_t at = 0, child = 1
        Py_DECREF(first)
        self.count -= 1
        cdef Entry last = self.entries[self.count]
        while child < self.count:
            if child + 1 < self.count and precedes(&self.entries[child + 1], &self.entries[child]):
                child += 1
            if precedes(&last, &self.entries[child]):
                break
            self.entries[at] = self.entries[child]
            at, child = child, 2 * child + 1
        self.entries[at] = last
        return first


@cython.final
cdef class Worker:
    """It is parked, or on its way to the ready tasks, or else busy."""

    cdef PyThread_type_lock bell  # Locked, but from when it is roused until it wakes.
    cdef bint has_begun, is_dismissed, is_busy
    cdef long long slice_end
    cdef object share

    def __cinit__(self):
        self.bell = PyThread_allocate_lock()
        if not self.bell:
            raise MemoryError
        PyThread_acquire_lock(self.bell, WAIT_LOCK)

    def __dealloc__(self):
        if self.bell:
            PyThread_free_lock(self.bell)


cdef class Workers(Executor):
    cdef public Py_ssize_t limit
    cdef readonly Workers parent

    # These change under the mutex.
    cdef ReadyList ready
    cdef list parked  # The latest goes first, while its caches are warm.
    cdef readonly Py_ssize_t started, busy  # A worker counts from before its thread starts.

    def __init__(self, limit, *, width, asynchronous, Workers parent=None):
        super().__init__(
            shares_loop=True, asynchronous=asynchronous, wraps_work=asynchronous, width=width
        )
        self.has_threads, self.limit, self.parent = True, clamped(limit), parent
        self.ready, self.parked = ReadyList(), []

    @property
    def waiting(self):
        return self.ready.count

    cpdef wake(self, Node node):
        self.engine.wake(node)

    def retire(self):
        lock()
        self.closed = True
        while self.parked:
            PyThread_release_lock((<Worker>self.parked.pop()).bell)
        unlock()

    cdef void offer(self, Node node) noexcept:
        """Put a task on the ready list, and see to it that a thread will come for it."""
        cdef bint suits_loop = self.engine.suits_loop(node), recruits = False
        lock()
        cdef bint is_short = self.ready.count >= self.started - self.busy
        cdef bint is_closed = self.closed and (self.parent is not None or not self.started)
        cdef bint to_loop = is_short and suits_loop and self.started >= self.limit
        if not (is_closed or to_loop):
            recruits = is_short and self.started < self.limit and not self.closed
            self.started += recruits
            # No later task may take the worker that is free for it, and then wait for it.
            self.ready.push(node, LLONG_MIN if suits_loop else node.priority)
            self.rouse_one()
        unlock()
        if is_closed:
            if self.parent is not None:
                self.parent.offer(node)  # Only markers are left for it.
        elif to_loop:  # The busy workers may be waiting for this very task.
            insist(self.engine.bridge.post, (self.engine.advance, node))
        elif recruits:
            self.recruit()

    cdef void rouse_one(self) noexcept:
        """Under the mutex."""
        if self.ready.count and self.parked and len(self.parked) + self.busy == self.started:
            PyThread_release_lock((<Worker>self.parked.pop()).bell)

    cdef void recruit(self) noexcept:
        """Start the thread of a worker that has been counted."""
        cdef Worker worker = Worker()
        cdef list unserved = []
        try:
            self.start_thread(worker)
            return
        except BaseException as error:
            cause = error
        lock()
        worker.is_dismissed = not worker.has_begun  # Its thread may start all the same.
        if worker.is_dismissed:
            self.started -= 1
            while self.ready.count and not (self.started and isinstance(cause, RuntimeError)):
                unserved.append(self.ready.pop())
            self.rouse_one()
        unlock()
        if isinstance(cause, RuntimeError):
            insist(self.lack_thread, (unserved, cause))
        else:
            hold_back(cause)
            for node in unserved:
                self.offer(node)

    def serve(self, Worker worker not None, share):
        cdef Node node
        cdef bint is_fresh = True, is_over
        lock()
        worker.has_begun, worker.share = True, share
        is_over = worker.is_dismissed
        unlock()
        while not is_over:
            lock()
            self.busy -= worker.is_busy
            worker.is_busy = self.ready.count > 0
            self.busy += worker.is_busy
            if worker.is_busy:
                node = self.ready.pop()
                self.rouse_one()
            elif self.closed:
                self.started -= 1
                is_over = True
            else:
                self.parked.append(worker)
            unlock()

            if worker.is_busy:
                if is_fresh:
                    is_fresh, worker.slice_end = False, clock() + SLICE_NS
                    if share.computes:
                        share.begin()
                self.drive(worker, node)
                node = None
            elif not is_over:
                is_fresh = True
                if share.computes:
                    share.rest()
                park(self.engine, worker.bell)

    cdef int drive(self, Worker worker, Node node) except -1:
        """Run a task, then one that it unblocks, until none is left or another comes first."""
        cdef Scheduler engine = self.engine
        cdef Node following
        cdef long long now
        while engine.proceed(node, True):
            if self.asynchronous:
                following = (self.parent or self).issue(node)
            else:
                following = engine.perform(node, False, ON_EXECUTOR)
            try:
                raise_held()
            except Exception as error:
                log_error("Internal error after %s", node, error=error)
            now = node.ended if node.done and not self.asynchronous else clock()
            node = following
            expired = now > worker.slice_end
            if expired:
                worker.share.worked(now - worker.slice_end + SLICE_NS)
                if node is not None or self.ready.count:
                    offer_gil()
                worker.slice_end = clock() + SLICE_NS
            if node is None:
                break
            if node.executor is not self or (self.ready.count and self.outranks(node, expired)):
                engine.wake_task(node)
                break
        return 0

    cdef bint outranks(self, Node node, bint expired) noexcept:
        """Whether a task that no other worker is free for is to go before this one."""
        lock()
        cdef bint is_short = self.ready.count > self.started - self.busy
        cdef long long rank = self.ready.entries[0].rank if is_short else 0
        unlock()
        return is_short and (rank < node.priority or (expired and rank == node.priority))
