# Giving each temporary a place that another has left, if there is one of about its size.

cdef enum:
    LEAST_ORDER = 12  # All of up to 4 KiB are near each other in size.
    NEAR_ORDERS = 3


@cython.final
@cython.no_gc
cdef class Slot:
    cdef Py_ssize_t size, offset
    cdef Base tenant


cdef inline int order_of(size_t size) noexcept:
    cdef int order = 0
    while (<size_t>1 << order) < size and order < 63:
        order += 1
    return order


def house(list bases, Py_ssize_t alignment, may_follow):
    cdef list vacant = [[] for _ in range(64)]  # By the power of two that their size rounds up to.
    cdef list slots = []
    cdef list ending = sorted(bases, key=operator.attrgetter("last"))
    cdef Py_ssize_t ended = 0, size, apart = 0, total = 0
    cdef Base base
    cdef Slot slot
    for base in bases:
        while (<Base>ending[ended]).last < base.first:
            slot = (<Base>ending[ended]).mark
            (<list>vacant[order_of(slot.size)]).append(slot)
            ended += 1
        size = (<Py_ssize_t>(base.layout.nbytes or 1) + alignment - 1) // alignment * alignment
        slot = take_slot(vacant, size, base, may_follow)
        if slot is None:
            slot = Slot.__new__(Slot)
            slots.append(slot)
        slot.size, slot.tenant, base.mark = max(slot.size, size), base, slot
        apart += size
    for slot in slots:
        slot.offset, slot.tenant = total, None
        total += slot.size
    cdef Base arena = Base("temporary", layout_of((total,), np.dtype("uint8")))
    for base in bases:
        base.home, base.shift, base.mark = arena, (<Slot>base.mark).offset, None
    return total, apart


cdef Slot take_slot(list vacant, Py_ssize_t size, Base base, may_follow):
    """The tightest that fits, or else the one that must grow least. Of equals, the latest."""
    cdef int own = order_of(size), step
    cdef int larger = min(63, max(<int>LEAST_ORDER, own + NEAR_ORDERS)) - own
    cdef Py_ssize_t at
    cdef list slots
    for step in range(larger + own + 1):
        slots = vacant[own + step if step <= larger else own + larger - step]
        for at in range(len(slots) - 1, -1, -1):
            if may_follow is None or may_follow(base, (<Slot>slots[at]).tenant):
                return slots.pop(at)
    return None
