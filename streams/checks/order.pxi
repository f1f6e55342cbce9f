# What happens before what, for explicit ordering. All of it belongs to the loop's thread.
#
# A task comes after the earlier ones of its strand, and after whatever those and it wait for. Each
# strand keeps its waits until the host has observed them, and a question is answered by walking
# back along them. Vector clocks would answer sooner, but each wait would copy one with an entry for
# every unobserved stream, which is quadratic when streams are many and short-lived.
#
# A wait is a tuple `(waiter, order, reach)`: from the task with the id `waiter` on, the strand
# comes after that other strand, up to its task with the id `reach`.

cdef enum:
    FIRST_SWEEP = 64

cdef long long NEXT_TASK = 1 << 62  # Stands for the id of a strand's next task.
cdef object KEY = object(), by_waiter = operator.itemgetter(0)


cdef class HappensBefore


@cython.final
cdef class Order:
    """What one strand comes after, and how much of it the host has seen to be over."""

    cdef HappensBefore device
    cdef long long observed  # The id of the last such task.
    cdef list waits  # Those not yet observed, in order. None in place of empty.
    cdef dict short_cuts  # The wait that reaches furthest into each other strand, directly or not.
    cdef readonly object unobserved  # On a checked stream, its tasks.
    cdef long long unobserved_bytes
    cdef object __weakref__

    cdef bint has_seen(self, long long task_id) noexcept:
        return task_id <= self.observed or task_id <= self.device.observed

    cdef int remember(self, Node node) except -1:
        if self.unobserved is None:
            self.unobserved = deque()
        if self.observed < self.device.observed:
            self.forget(self.device.observed)
        self.unobserved.append(node)
        self.unobserved_bytes += node.nbytes
        return 0

    cdef int forget(self, long long task_id) except -1:
        while self.unobserved and (<Node>self.unobserved[0]).id <= task_id:
            self.unobserved_bytes -= (<Node>self.unobserved.popleft()).nbytes
        return 0

    cdef tuple short_cut(self, Order goal, long long task_id):
        """A wait that is known to reach that task of the goal's."""
        cdef tuple wait = None if self.waits is None else <tuple>self.short_cuts.get(goal)
        return wait if wait is not None and <long long>wait[2] >= task_id else None


cdef class HappensBefore(Observer):
    cdef readonly bint checked
    cdef long long observed  # The host has seen every task with a lower id to be over.
    # Strands with unobserved waits. Only those that lead to another device must be kept alive.
    cdef list waiting
    cdef set crossing
    cdef Py_ssize_t sweep_at

    def __cinit__(self):
        self.waiting, self.crossing = [], set()

    cpdef submitted(self, Node node, list earlier, after):
        if self.checked or after:
            order = self.order(node)
            if after and node.kind is not POOL:  # The pool's waits depend on timing.
                self.link(order, node.id, after)

    cpdef seen(self, Node node):
        if node.done and not node.is_dropped():
            see(strand_of(node), node.id)

    def synchronized(self, long long before):
        self.observed = max(self.observed, before)
        for order in self.sweep() if self.waiting else ():
            see_order(order, before)

    cdef Order order(self, Node node):
        cdef Strand strand = <Strand>strand_of(node)
        cdef Order order = order_of(strand)
        if order is None:
            order = Order.__new__(Order)
            order.device = self
            strand.attach(KEY, order)
        return order

    cdef int link(self, Order order, long long waiter, after) except -1:
        """Note that a task waits for others. Waits that lead to no checked device aren't kept."""
        cdef Node other
        cdef Order theirs
        for other in after:
            theirs = order_of(strand_of(other))
            if theirs is None or theirs is order or theirs.has_seen(other.id):
                continue
            if theirs.waits is None and not theirs.device.checked:
                continue
            wait = waiter, theirs, other.id
            if order.waits is None:
                self.waiting.append(weakref.ref(order))
                order.waits, order.short_cuts = [wait], {}
                if len(self.waiting) > max(<Py_ssize_t>FIRST_SWEEP, self.sweep_at):
                    self.sweep()
            else:
                order.waits.append(wait)
            if order.short_cut(theirs, other.id) is None:
                order.short_cuts[theirs] = wait
            if theirs.device is not self:
                self.crossing.add(order)
        return 0

    cdef list sweep(self):
        cdef dict live = {}
        cdef Order order
        for reference in self.waiting:
            order = reference()
            if order is not None and order.waits:
                live[order] = reference
        self.waiting, self.sweep_at = list(live.values()), 4 * len(live)
        return list(live)


cdef class BaseRaceChecker(HappensBefore):
    cdef readonly object exempt

    def __init__(self):
        self.checked, self.exempt = True, weakref.WeakSet()

    cpdef objection(self, Node node, list earlier, after):
        cdef Node other
        for other in () if node.exempt else earlier:
            # A dropped task may stand in front of earlier ones on its strand that did run.
            if not is_ordered(other, strand_of(node), after):
                if other.is_dropped() or self.remembers(other):
                    return self.race(node, after)
        return None

    cpdef submitted(self, Node node, list earlier, after):
        if not node.counted:
            return HappensBefore.submitted(self, node, earlier, after)
        cdef Order order = self.order(node)
        if node.exempt:
            self.exempt.add(node)
            after = [*(earlier or ()), *after]
        elif node.reads or node.writes:
            node.notes = displaced_by(node)
        if after:
            self.link(order, node.id, after)
        if not node.lane.track.concurrent:
            order.remember(node)

    cpdef ended(self, Node node):
        if not node.is_dropped():
            node.notes = None

    cpdef seen(self, Node node):
        if node.is_dropped():  # That tells the host nothing of the tasks before it.
            self.exempt.add(node)
        else:
            HappensBefore.seen(self, node)

    cpdef bint remembers(self, Node node) except -1:
        """Whether a later submit can race with it, or with a task that it hides."""
        if node.is_marker or is_seen(node):  # The markers in memory's history use no bytes.
            return False
        if node not in self.exempt:
            return True
        for access in (node.notes or ()) if node.is_dropped() else ():
            if not is_seen(access[0]):
                return True
        return False


cdef list displaced_by(Node node):
    """The accesses that memory's history will forget for this task's."""
    cdef list found = []
    cdef Region region
    for region in node.reads:
        reader = region.readers.get(strand_of(node))
        if reader is not None:
            found.append((reader, region, False))
    for region in node.writes:
        if region.views is not None and type(region) is Storage:
            found += region.accesses()
        else:
            found += region.own_accesses()
    return found


cpdef Order order_of(Strand strand):
    return None if strand.attachments is None else <Order>strand.attachments.get(KEY)


cpdef bint is_seen(Node node) except -1:
    cdef Order order = order_of(strand_of(node))
    return order is not None and order.has_seen(node.id)


cpdef see(Strand strand, long long task_id):
    cdef Order order = order_of(strand)
    if order is not None:
        see_order(order, task_id)


def see_backlog_below(Strand strand, double tasks, double nbytes):
    cdef Order order = order_of(strand)
    while order is not None and order.unobserved:
        if len(order.unobserved) < tasks and order.unobserved_bytes < nbytes:
            return
        first = order.unobserved[0].id
        order.forget(first)
        see_order(order, first)


cdef int see_order(Order order, long long task_id) except -1:
    cdef list places = [(0, order, task_id)], waits
    for _, order, task_id in places:
        if task_id <= order.observed:
            continue
        order.observed = task_id
        order.forget(task_id)
        waits = order.waits
        if waits is None:
            continue
        count = bisect.bisect_right(waits, task_id, key=by_waiter)
        places += waits[:count]
        del waits[:count]
        if not waits:
            order.waits = order.short_cuts = None
            order.device.crossing.discard(order)
        elif len(order.short_cuts) > 2 * len(waits) + FIRST_SWEEP:
            order.short_cuts = {wait[1]: wait for wait in waits}
    return 0


cpdef bint is_ordered(Node task, Strand strand, after) except -1:
    cdef Order goal = order_of(strand_of(task)), order = order_of(strand)
    if goal is None:
        return False
    if order is not None and order.waits is not None:
        if order.short_cut(goal, task.id) is not None:
            return True
        # The next commonest case: it has forked from a stream that had waited for the task.
        _, parent, reach = order.waits[-1]
        wait = (<Order>parent).short_cut(goal, task.id)
        if wait is not None and wait[0] <= reach:
            return True
    if goal.has_seen(task.id) or (order is not None and leads_to(goal, task.id, order, NEXT_TASK)):
        return True
    for node in after:
        if follows(node, task):
            return True
    return False


cpdef bint follows(Node later, Node task) except -1:
    cdef Order goal = order_of(strand_of(task)), order = order_of(strand_of(later))
    return goal is not None and order is not None and leads_to(goal, task.id, order, later.id)


cdef bint leads_to(Order goal, long long goal_id, Order order, long long reach) except -1:
    # A trail says how the search came to a place: by which strand's wait, and the trail before
    # that.
    cdef list places = [(order, reach, None)]
    cdef dict searched = {}
    cdef tuple wait
    while places:
        order, reach, trail = places.pop()
        if order is goal and reach >= goal_id:
            return True
        # Only what was submitted after the task can wait for it.
        low = searched.get(order, goal_id)
        if order.waits is None or reach <= low:
            continue
        wait = order.short_cut(goal, goal_id)
        if wait is not None and wait[0] <= reach:
            while trail is not None:  # So that no later search need go this far.
                order, waiter, trail = trail
                if order.short_cut(goal, wait[2]) is None:
                    order.short_cuts[goal] = waiter, goal, wait[2]
            return True
        searched[order] = reach
        start = bisect.bisect_right(order.waits, low, key=by_waiter)
        stop = bisect.bisect_right(order.waits, reach, start, key=by_waiter)
        for waiter, theirs, their_reach in order.waits[start:stop]:
            places.append((theirs, their_reach, (order, waiter, trail)))
    return False
