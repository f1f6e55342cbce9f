# Passing a quick task to a worker and back, with neither thread going to sleep.
#
# Waking a thread takes ten times as long as a small task. So when a program awaits one quick task
# after another, and has submitted nothing else, both threads poll for a moment before they sleep.
# They also take turns at the GIL, since a thread that finds it taken sleeps too.

cdef extern from * nogil:
    """
    #ifdef _WIN32
    #include <windows.h>
    #define ms_yield SwitchToThread
    #else
    #include <sched.h>
    #define ms_yield sched_yield
    #endif
    #define ms_flag(address) (*(volatile int *)(address))
    #define ms_set_flag(address, value) (ms_flag(address) = (value))
    """
    void yield_core "ms_yield"()
    bint read_flag "ms_flag"(bint *flag)
    void set_flag "ms_set_flag"(bint *flag, bint value)

cdef long long QUICK_NS = 100_000  # The longest that either thread polls.
cdef long long SUBMIT_NS = 10_000  # From a submit to the wait that follows it, at most.
cdef int QUICK_STREAK = 8  # So many waits in a row must have been quick.
cdef int LEAST_SMALL = 16, LEAST_DYNAMIC = 64, MOST_VAIN_OFFERS = 4  # See `let_catch_up`.


cdef inline bint is_in_quick_streak(Scheduler engine) noexcept:
    return engine.quick_waits >= QUICK_STREAK


cdef inline bint may_be_quick(Node node) noexcept:
    """Whether it is the latest task, and a worker with a core of its own can start it at once."""
    return (
        node.id == last_id
        and node.lane.engine.unfinished_count <= 1
        and node.placement is not LOOP
        and node.executor.has_threads
        and node.lane.engine.executor.width > 1
    )


cdef void note_wait(Scheduler engine, Node node, long long began) noexcept:
    cdef bint was_quick = node.id == last_id and node.ended - began < QUICK_NS
    engine.quick_waits = min(engine.quick_waits + 1, QUICK_STREAK) if was_quick else 0


cdef void poll_for_worker(Scheduler engine) noexcept:
    """On the loop: let a worker have the GIL, until it has run out of work."""
    cdef long long deadline = clock() + QUICK_NS
    with nogil:
        set_flag(&engine.gil_is_offered, True)
        while read_flag(&engine.gil_is_offered) and clock() < deadline:
            yield_core()
        set_flag(&engine.gil_is_offered, False)


cdef void park(Scheduler engine, PyThread_type_lock bell) noexcept:
    """On a worker: wait to be roused."""
    cdef long long deadline = clock() + QUICK_NS if is_in_quick_streak(engine) else 0
    with nogil:
        set_flag(&engine.gil_is_offered, False)
        while not PyThread_acquire_lock(bell, NOWAIT_LOCK if clock() < deadline else WAIT_LOCK):
            yield_core()
        if deadline:
            deadline = clock() + SUBMIT_NS
            while not read_flag(&engine.gil_is_offered) and clock() < deadline:
                pass


cdef void let_catch_up(Scheduler engine, Lane lane) noexcept:
    """On the loop, after it has queued a built-in op that is small, or of dynamic shape.

    A loop that submits without pause leaves a worker the GIL only every few milliseconds. One
    large op would so have all the small ones after it queued too, at several times the cost.
    Those of dynamic shape are always queued, and a long queue of them costs garbage collections.
    """
    engine.queued_small += 1
    if engine.queued_small < LEAST_SMALL << engine.vain_offers:
        return
    engine.queued_small = 0
    lock()
    cdef long long unfinished = engine.unfinished_count
    cdef bint may_end_soon = lane.oldest is not None and lane.oldest.blocker is None and (
        lane.oldest.placement is not WORKER
        or (lane.oldest.kind is KERNEL and unfinished >= LEAST_DYNAMIC)
    )
    unlock()
    if may_end_soon and engine.executor.has_threads and not (engine.observers or inside()):
        poll_for_worker(engine)
        is_vain = engine.unfinished_count == unfinished
        engine.vain_offers = min(engine.vain_offers + 1, MOST_VAIN_OFFERS) if is_vain else 0
