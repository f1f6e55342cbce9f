# The life of a task: admit, set going, proceed, perform, finish.

cdef enum:
    MOST_STEPS_ON_LOOP = 64

cdef enum:  # Where a task is performed.
    ON_EXECUTOR, ON_LOOP, IN_ITS_SUBMIT


cdef class Scheduler:
    def __init__(self, Executor executor, Inbox bridge, Owner root, host_track, debug, max_tasks):
        self.executor, self.bridge, self.root, self.debug = executor, bridge, root, debug
        self.born, self.max_tasks, self.observers = root.id, clamped(max_tasks), []
        self.is_open, self.home, self.submitter = True, thread_id(), thread_id()
        self.host_lane = Lane(self, host_track, serial=False)

    def now(self):
        return clock() if self.executor.clock is None else clamped(self.executor.clock())

    cdef long long read_clock(self) noexcept:
        if self.executor.clock is None:
            return clock()
        try:
            return self.now()
        except BaseException as error:
            hold_back(error)
            return NO_TIME

    cpdef Owner owner(self, Owner scope):
        while scope is not None and not scope.id:
            scope = scope.parent
        if scope is None or self.takes_any_thread:
            return self.root
        if scope.id > self.born or (self.in_any_scope and scope.thread == self.home):
            return scope
        return self.root

    def check_open(self):
        self.check_submitter()

    def check_thread(self):
        if thread_id() != self.submitter:
            self.refuse_other_thread()

    cdef int check_submitter(self) except -1:
        if thread_id() != self.submitter and not self.takes_any_thread:
            self.refuse_other_thread()
            self.refuse_if_closed()
        return 0

    cdef bint is_quiet(self) noexcept:
        """Whether a task that ran now, to its end, would leave nothing for any other to know."""
        return (
            self.last_busy is None
            and self.executor.has_threads
            and not (self.observers or self.debug or self.executor.asynchronous or inside())
        )

    # Submitting, on the loop's thread.

    def submit(self, work, Lane lane not None, site, after=(), Outcome outcome=None):
        cdef Node node = node_for(work)
        self.admit(node, lane, site, after, outcome)
        return node

    def preflight(self, work, Lane lane not None, site, after, long long tasks):
        cdef Node node = node_for(work)
        self.check_submitter()
        if self.unfinished_count + tasks > self.max_tasks:
            raise self.full()
        if lane.max_pending and lane.is_full():
            raise self.lane_full(lane)
        if self.observers and not inside():
            self.prepare(node, lane, site)
            raise_objection(node, conflicts(strand_of(node), node.reads, node.writes), after)

    def hold(self, site):
        cdef Node node = node_for(marker(HOLD))
        self.prepare(node, self.host_lane, site)
        node.id, node.stage, node.deps = next_id(), SUSPENDED, []
        return node

    def tie(self, Node hold, Node task):
        lock()
        if not hold.done:
            hold.deps.append(task)
        cdef bint is_awaited = hold.waiters is not None
        unlock()
        for observer in self.observers if is_awaited else ():
            observer.blocked(hold)

    def assist(self, Node task, work):
        cdef Node node = node_for(work)
        self.prepare(node, self.host_lane, task.site)
        node.priority, node.context = task.priority, PyContext_CopyCurrent()
        lock()
        node.id = take_id()  # Under the mutex, since `last_tasks` may be called meanwhile.
        self.host_lane.append(node)
        unlock()
        self.wake_task(node)
        raise_held()

    cdef int prepare(self, Node node, Lane lane, site) except -1:
        """Fill in what follows from the task's lane."""
        node.lane, node.site, node.priority, node.owner = lane, site, lane.priority, self.root
        node.counted = lane.fork is None and not node.is_marker
        executor = lane.executor
        if lane.serial:
            node.shared_strand = lane
        # One that waits for other ranks takes no slot: theirs might be behind it in their queues.
        elif node.is_marker or (node.strategy is not None and node.strategy.needs_peers()):
            executor = self.executor
        elif lane.slots is not None:
            node.gates = lane.own_gates + node.gates
        if node.executor is None:
            node.executor = executor
        node.issuable = executor.asynchronous and node.placement not in (LOOP, WORKER)
        return 0

    cdef int admit(self, Node node, Lane lane, site, after, Outcome outcome) except -1:
        """Put a task on a lane, behind `after`, its inputs, and all that it conflicts with."""
        self.check_submitter()
        self.prepare(node, lane, site)
        scope = get_value(scope_variable) if lane.fork is None else lane.fork.owner
        if scope is not None:
            node.owner = Scheduler.owner(self, scope)
        if self.unfinished_count >= self.max_tasks and node.counted and not node.exempt:
            raise self.full()
        if lane.max_pending and node.counted and not node.exempt and lane.is_full():
            raise self.lane_full(lane)
        node.submitted = self.read_clock()
        if node.inputs:
            after = [*after, *[(<Outcome?>source).node for source in node.inputs]]
        if outcome is None and self.debug:
            outcome = Outcome()
        if outcome is not None:
            outcome.node, node.receiver = node, outcome
        if inside():  # It comes from a finalizer or a signal handler.
            node.id, node.context = next_id(), PyContext_CopyCurrent()
            later(link_postponed, node, after)
            return 0
        self.link(node, after, True)
        if self.debug and node.stage == FAILED:
            raise outcome.failure.retrieve()
        return 0

    cdef int link(self, Node node, after, bint refusable) except -1:
        cdef Lane lane = node.lane
        cdef list earlier = None
        enter()  # Memory's history is the loop's thread's, and only a finalizer could disturb it.
        try:
            node.id = next_id()
            if node.counted and (node.reads or node.writes):
                earlier = conflicts(strand_of(node), node.reads, node.writes)
            if self.observers:
                if earlier is not None and refusable:
                    raise_objection(node, earlier, after)
                for observer in self.observers:
                    (<Observer>observer).submitted(node, earlier, after)
            if earlier is not None or after:
                depend_on(node, earlier, after)
            if node.owner is not self.root and not node.is_marker:
                Roster.enlist(node.owner, node)
            if node.context is None and not runs_in_its_submit(node):
                node.context = PyContext_CopyCurrent()
            if node.counted and (node.reads or node.writes):
                record(node, node.reads, node.writes)
        except BaseException:
            node.stage = node.bound_for = DISCARDED
            node.done = True
            empty(node)
            leave()
            raise_held()
            raise
        if self.executor.has_threads:
            set_tracked(node, False)
        lock()
        lane.append(node)
        cdef bint has_turn = node.has_turn()
        unlock()
        leave()
        if has_turn:
            self.set_going(node)
        return raise_held()

    cdef void set_going(self, Node node) noexcept:
        if self.suits_loop(node) or (self.debug and node.executor is self.executor):
            if self.proceed(node, True):
                self.wake_task(self.perform(node, False, IN_ITS_SUBMIT))
        elif not self.executor.shares_loop or self.proceed(node, False):
            self.wake_task(node)

    cdef bint suits_loop(self, Node node) noexcept:
        """Whether the task needs no worker."""
        if not self.executor.shares_loop or node.issuable:  # Only the executor can issue a task.
            return False
        if node.placement is LOOP or node.stage == DROPPED:
            return True
        return node.placement is SPOT and not self.executor.asynchronous

    def advance(self, Node node):
        for _ in range(MOST_STEPS_ON_LOOP):
            if node is None or node.lane.engine is not self or not self.suits_loop(node):
                break
            node = self.perform(node, False, ON_LOOP) if self.proceed(node, True) else None
        self.wake_task(node)
        raise_held()

    # For executors.

    def wake(self, Node node):
        self.wake_task(node)
        raise_held()

    def is_ready(self, Node node not None):
        return self.proceed(node, False)

    def begin(self, Node node not None):
        return self.proceed(node, True)

    def execute(self, Node node not None, bint issue=False):
        following = self.perform(node, issue, ON_EXECUTOR)
        try:
            raise_held()
        except BaseException:
            self.wake_task(following)
            raise
        return following

    def complete(self, Node node not None, long long ended=NO_TIME):
        node.ended = ended
        self.wake_task(self.finish(node))
        raise_held()

    def set_fault(self, failure):
        lock()
        if self.fault is None:
            self.fault = failure
        unlock()

    cdef void wake_task(self, Node node) noexcept:
        if node is None:
            return
        if node.executor.has_threads:
            (<Workers>node.executor).offer(node)
        else:
            insist(node.executor.wake, (node,))

    cdef bint proceed(self, Node node, bint take) noexcept:
        """Whether the task can start. If so, and with `take`, this thread now has it in hand."""
        if node.issuable and (node.may_wait or node.gates):
            insist(keep_on_host_if_skipped, (node,))
        lock()
        cdef bint is_ready = node.can_start()
        cdef bint is_blocked = node.blocker is not None
        if is_ready and take:
            node.runner = thread_id()
            if node.stage == QUEUED:
                node.stage = RUNNING
        unlock()
        if is_blocked:
            for observer in self.observers:
                insist(observer.blocked, (node,))
        return is_ready

    cdef Node perform(self, Node node, bint issue, int place):
        """Run or skip a task that is in hand. Returns one that is ready and not yet woken."""
        if node.started == NO_TIME and (node.counted or node.timed):
            node.started = self.read_clock()
        if node.may_skip():
            insist(self.skip, (node,))
            if node.bound_for:
                return self.mark_issued(node) if issue and node.issuable else self.finish(node)
        try:
            result = self.executor.run(node) if self.executor.wraps_work else node.call()
        except BaseException as error:
            if place == ON_EXECUTOR or isinstance(error, Exception) or self.debug:
                insist(self.fail, (node, error))
            else:  # It is Ctrl-C, and not the task's own doing.
                if node.placement is LOOP or node.is_marker:
                    following = self.perform(node, issue, place)
                    hold_back(error)
                    return following
                hold_back(error)
                if place == ON_LOOP:
                    insist(self.interrupt, (node,))
            # As after an interrupted NumPy call, its outputs count as written.
            if not node.bound_for:
                node.bound_for = CANCELLED
            # It may have issued a part of its work, and so must keep its place.
            return self.mark_issued(node) if issue else self.finish(node)
        if result is not PENDING:
            return self.succeed(node, result, issue)
        lock()
        cdef bint is_resolved = node.verdict is not None
        if not is_resolved:
            node.stage, node.runner = SUSPENDED, 0
        unlock()
        return self.settle(node) if is_resolved else None

    cdef Node succeed(self, Node node, result, bint issue):
        node.bound_for = SUCCEEDED
        if node.receiver is not None:
            node.receiver.value = result
        if are_marked(node.writes):
            insist(self.publish, (node,))
        return self.mark_issued(node) if issue else self.finish(node)

    cdef Node settle(self, Node node):
        """End a task that has been resolved, and that this thread has in hand."""
        result, error = node.verdict
        if error is None:
            return self.succeed(node, result, False)
        insist(self.fail, (node, error))
        return self.finish(node)

    cdef Node mark_issued(self, Node node):
        lock()
        node.stage = ISSUED
        node.lane.pass_turn(node)
        cdef Node successor = node.lane.turn
        unlock()
        return self.pass_on(node, successor)

    cdef Node finish(self, Node node):
        """The one way out. Returns as `perform` does."""
        cdef Lane lane = node.lane
        if node.ended == NO_TIME:  # An asynchronous device may have given its own time.
            node.ended = self.read_clock()
        if node.strategy is not None:
            insist(node.strategy.release, ())
        node.release()

        lock()
        cdef bint had_turn = lane.turn is node, has_callbacks = bool(node.callbacks)
        node.stage, node.done = node.bound_for or FAILED, True
        lane.remove(node)
        cdef Node successor = lane.turn if had_turn else None
        if has_callbacks:  # Here, so that whoever sees a later task done finds them in the inbox.
            self.bridge.add(node)
        unlock()

        empty(node)
        if self.observers:
            for observer in self.observers:
                tell_ended(observer, node)
        if has_callbacks:
            self.bridge.ring()
        if lane.watchers:
            for watcher in lane.watchers.copy():
                insist(watcher, ())
        return self.pass_on(node, successor)

    cdef Node pass_on(self, Node node, Node successor):
        """Wake the tasks that were waiting for this one, but for one that is returned instead."""
        cdef Node kept = None, waiter
        cdef list waiters
        if node.waiters is not None:
            waiters = []
            lock()
            while node.waiters is not None:
                waiter = node.waiters
                waiters.append(waiter)
                waiter.wait_at(None)
            unlock()
            for waiter in waiters:
                kept = self.keep_one(kept, waiter)
        for gate in node.gates if node.done else ():
            kept = self.keep_one(kept, (<Gate>gate).release(node))
        if successor is None:
            return kept
        if kept is None:
            return successor
        return self.keep_one(kept, successor)

    cdef Node keep_one(self, Node kept, Node candidate):
        """A thread goes on with the last task that is ready, and so wakes no other for nothing."""
        if candidate is None:
            return kept
        if candidate.lane.engine is not self or not self.executor.has_threads:
            self.wake_task(candidate)
            return kept
        if not self.proceed(candidate, False):
            return kept
        self.wake_task(kept)
        return candidate

    # Ending, from any thread.

    def resolve(self, Node node not None, result=None, error=None, bint go_on=False):
        if inside():
            later(self.resolve, node, result, error, go_on)
            return
        cdef tuple verdict = (result, error)
        cdef bint in_hand = False
        lock()
        if node.verdict is None and not node.done:
            node.verdict = verdict  # If its `run` has yet to return, `perform` will find this.
            if node.stage == SUSPENDED:
                node.stage, node.runner, in_hand = RUNNING, thread_id(), True
        unlock()
        cdef Node following = self.settle(node) if in_hand else None
        if go_on and following is not None:
            self.advance(following)
        else:
            self.wake_task(following)
        raise_held()

    def drop(self, Node node not None, failure):
        lock()
        node.cancel_requested = True
        cdef bint was_queued = node.stage == QUEUED
        work, outcome = node.strategy, node.receiver
        if was_queued:
            node.stage, node.failure = DROPPED, failure
            node.lane.tally.dropped += node.counted
            if outcome is not None and outcome.failure is None:
                outcome.failure = failure
        cdef bint has_turn = node.has_turn()
        unlock()
        if not was_queued:
            return False
        for observer in self.observers:
            insist(observer.dropped, (node,))
        if work is not None:
            insist(work.forgo, (node, failure))
        if node.callbacks:
            self.bridge.add(node)
            self.bridge.ring()
        if has_turn and self.executor.shares_loop:
            self.wake_task(node)  # It may be waiting for a worker, and now needs none.
        raise_held()
        return True

    def hand_over(self, Node node not None, wait):
        if node.done or not may_be_quick(node):
            return wait()
        cdef long long began = clock()
        if is_in_quick_streak(self):
            poll_for_worker(self)
        try:
            return wait()
        finally:
            note_wait(self, node, began)

    # Looking on, from any thread.

    def halt(self):
        self.halted = True
        for lane in self.busy_lanes():
            for node in lane.unfinished():
                lock()
                set_tracked(node, True)
                unlock()

    def see(self, Node node not None):
        for observer in self.observers:
            (<Observer>observer).seen(node)

    def busy_lanes(self):
        cdef list found = []
        lock()
        cdef Lane lane = self.last_busy
        while lane is not None:
            found.append(lane)
            lane = lane.earlier
        unlock()
        return found

    def last_tasks(self, long long since):
        cdef list found = []
        cdef Node node
        lock()
        cdef Lane lane = self.last_busy
        while lane is not None and lane.latest > since:
            node = lane.newest
            while node is not None and node.id > since:
                found.append(node)
                node = None if lane.serial else node.previous
            lane = lane.earlier
        unlock()
        return found

    def counts(self):
        cdef long long endings[11]
        lock()
        cdef long long unfinished = self.unfinished_count
        endings = self.endings
        unlock()
        ended = endings[<int>SUCCEEDED], endings[<int>FAILED], endings[<int>SKIPPED]
        ended += (endings[<int>CANCELLED] + endings[<int>DISCARDED],)
        return (unfinished + sum(ended), unfinished, *ended)


cdef bint runs_in_its_submit(Node node) noexcept:
    """Whether that is certain, so that it needs no copy of the context."""
    cdef Scheduler engine = node.lane.engine
    if node.placement is not SPOT or node.pending or node.gates or engine.debug:
        return False
    return node.lane.turn is None and engine.suits_loop(node)


cdef int depend_on(Node node, list earlier, after) except -1:
    cdef list deps = [dep for dep in (earlier or []) + list(after) if not (<Node?>dep).done]
    if deps:
        node.deps, node.pending = deps, len(deps)
    return 0


cdef int raise_objection(Node node, list earlier, after) except -1:
    for observer in node.lane.engine.observers:
        error = (<Observer>observer).objection(node, earlier or [], after)
        if error is not None:
            raise error
    return 0


cdef void tell_ended(Observer observer, Node node) noexcept:
    try:
        observer.ended(node)
    except BaseException as error:
        hold_back(error)


cdef void set_tracked(Node node, bint tracked) noexcept:
    """An unfinished task can't be garbage, so the collector is spared looking at it meanwhile.

    That would take a third of a small task's time, and more the longer the queue.
    """
    if PyObject_GC_IsTracked(node) != tracked:
        track(node, tracked)
        track(node.context, tracked)
        track(node.receiver, tracked)


cdef inline void track(value, bint tracked) noexcept:
    if value is None:
        pass
    elif tracked:
        PyObject_GC_Track(<PyObject *>value)
    else:
        PyObject_GC_UnTrack(<PyObject *>value)


cdef void empty(Node node) noexcept:
    """Memory's history keeps a task past its end, so by then it must hold nothing heavy."""
    lock()  # These may be the last references to a program's objects, so they outlast the mutex.
    set_tracked(node, True)
    work, outcome, verdict, deps = node.strategy, node.receiver, node.verdict, node.deps
    inputs, reads, writes = node.inputs, node.reads, node.writes
    node.strategy = node.receiver = node.verdict = node.deps = None
    node.inputs = node.reads = node.writes = ()
    node.pending = 0
    unlock()
    if work is not None and (node.failure is not None or verdict is not None):
        work.inputs = work.reads = work.writes = ()  # They lead to a traceback that holds it.
    node.context = node.failure = None


def link_postponed(Node node, after):
    node.lane.engine.link(node, after, False)


def keep_on_host_if_skipped(Node node):
    """With nothing to issue, a task had better wait for its predecessors on the host."""
    lock()
    cdef bint is_next = node.has_turn() and node.dependency() is None
    unlock()
    if is_next and (node.stage == DROPPED or node.lane.engine.inherited(node) is not None):
        node.issuable = False
