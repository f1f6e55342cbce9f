# Those whom the engine works with: whoever owns its tasks, runs them, or only looks on.

cdef enum:
    FIRST_SWEEP = 64


cdef class Roster:
    def __cinit__(self):
        self.nodes = []

    cpdef enlist(self, Node node):
        self.nodes.append(node)
        if len(self.nodes) > max(<Py_ssize_t>FIRST_SWEEP, self.sweep_at):
            self.nodes = [each for each in self.nodes if is_needed(each)]
            self.sweep_at = 2 * len(self.nodes)


cdef bint is_needed(Node node) except -1:
    return bool(node.callbacks) or not node.is_spent()


cdef class Owner(Roster):
    def adopt_callback(self, Node node):
        if self.id and (node.done or node.is_marker):
            self.enlist(node)


cdef class Executor:
    def __init__(self, *, clock=None, shares_loop, asynchronous, wraps_work, width):
        self.clock, self.shares_loop, self.asynchronous = clock, shares_loop, asynchronous
        self.wraps_work, self.width = wraps_work, width

    cpdef wake(self, Node node):
        raise NotImplementedError

    def start(self, engine):
        self.engine = engine

    def retire(self):
        pass

    def is_exhausted(self, waiting):
        return False


cdef class Observer:
    cpdef objection(self, Node node, list earlier, after):
        return None

    cpdef submitted(self, Node node, list earlier, after):
        pass

    cpdef ended(self, Node node):
        pass

    cpdef seen(self, Node node):
        pass

    cpdef bint remembers(self, Node node) except -1:
        return False

    def dropped(self, node):
        pass

    def blocked(self, node):
        pass

    def failed(self, failure, node):
        pass

    def synchronized(self, before):
        pass
