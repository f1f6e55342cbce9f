# The observer that hands a device's tasks to the traces that are recording.

cdef object span_variable = current_span
cdef list logs = records.active


@cython.final
cdef class TaskRecord:
    """A `records.Record`: what was so at the submit, and the task itself for all that follows."""

    cdef Node node
    cdef readonly long long submitted
    cdef readonly object within, causes

    @property
    def id(self):
        return self.node.id

    @property
    def track(self):
        return self.node.lane.track

    @property
    def label(self):
        return self.node.label

    @property
    def site(self):
        return self.node.site

    @property
    def state(self):
        return self.node.state.word

    @property
    def started(self):
        has_run = self.node.started != NO_TIME and self.node.state not in NEVER_RUN
        return self.node.started if has_run else None

    @property
    def ended(self):
        return self.node.ended if self.node.done and self.node.ended != NO_TIME else None

    @property
    def detail(self):
        return self.node.detail


@cython.final
cdef class Tracer(Observer):
    cdef Scheduler engine
    cdef list first_steps  # Of the replay that is being submitted.

    def __init__(self, Scheduler engine not None):
        self.engine, self.first_steps = engine, []
        records.subscribe(self.follow)

    def close(self):
        records.unsubscribe(self.follow)

    def follow(self, bint recording):
        self.engine.detach(self)
        self.engine.traced = recording
        if recording:
            self.engine.attach(self)
            self.engine.bridge.watch_for_stalls(self.engine.home)

    cpdef submitted(self, Node node, list earlier, after):
        cdef TaskRecord record = TaskRecord.__new__(TaskRecord)
        node.timed = True
        record.node, record.submitted = node, self.engine.read_clock()
        record.within, record.causes = get_value(span_variable), ()
        if earlier or after:
            record.causes = causes_of(node, earlier or [], after)
            if node.lane.fork is not None and after[0].kind is HOLD:
                self.first_steps.append(record)
        if node.kind is FORK:
            self.splice(record, node)
        for log in logs:
            tasks = log.tasks
            if len(tasks) == tasks.maxlen and (<TaskRecord?>tasks[0]).node.state in UNDER_WAY:
                log.stragglers.append(tasks[0])
            tasks.append(record)

    cdef int splice(self, TaskRecord record, Node node) except -1:
        """Put a replay's steps between what it waits for and its end."""
        cdef TaskRecord step
        causes, fork = list(record.causes), node.strategy
        previous = node.lane.last() if node.lane.serial else None
        if previous is not None:
            causes.append((previous.id, "event"))
        for step in self.first_steps:
            if step.node.lane.fork is fork:
                step.causes = causes
        self.first_steps = []
        record.causes = [(fork.last.id, "data")]
        return 0


cdef tuple causes_of(Node node, list earlier, after):
    """Why a task comes after each of these."""
    cdef dict causes = {}
    cdef Node dep
    for dep in after:
        causes[dep.id] = "pool" if dep.kind is POOL or node.kind is POOL else "event"
    for dep in earlier:
        causes[dep.id] = "pool" if dep.kind is POOL else "data"
    return tuple(causes.items())
