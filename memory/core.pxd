cimport cython

cdef enum:
    INLINE_AXES = 8

@cython.final
cdef class Layout:
    cdef readonly tuple shape, strides
    cdef readonly object dtype, size, nbytes, padded, low, high
    cdef readonly bint contiguous, row_major, repeats
    cdef readonly object pattern
    cdef Py_ssize_t ndim, itemsize, alignment
    cdef char kind  # Its dtype's.
    cdef Layout known_kin, known_element
    cdef tuple key  # By which it is interned.
    # The rest holds only if it `is_inline`: not empty, not huge, and with few axes.
    cdef bint is_inline
    cdef Py_ssize_t count, lowest, highest  # Its `size`, `low` and `high`.
    cdef Py_ssize_t grain  # The greatest common divisor of its long axes' strides, or else 0.
    cdef Py_ssize_t lengths[INLINE_AXES]
    cdef Py_ssize_t steps[INLINE_AXES]
    cdef Layout kin(self)

cdef Layout packed_layout(dtype, Py_ssize_t ndim, Py_ssize_t *lengths)
cdef bint lie_apart(Layout first, Layout second, Py_ssize_t distance) noexcept

cdef inline Py_ssize_t magnitude(Py_ssize_t number) noexcept:  # `abs` would make a Python int.
    return -number if number < 0 else number

cdef inline Py_ssize_t gcd(Py_ssize_t first, Py_ssize_t second) noexcept:
    first, second = magnitude(first), magnitude(second)
    while second:
        first, second = second, <Py_ssize_t>(<size_t>first % <size_t>second)
    return first

cdef class Strand:
    cdef dict attachments
    cdef object __weakref__
    cpdef attached(self, key)

cdef class User(Strand):
    cdef readonly long long id
    cdef public bint done
    cdef object shared_strand
    cdef bint is_spent(self) except -1

cdef inline strand_of(User user):
    return user if user.shared_strand is None else user.shared_strand

cdef class ViewHistory
cdef class Storage

cdef class Region:
    cdef readonly User writer
    cdef readonly dict readers
    cdef readonly list marks
    cdef readonly ViewHistory views
    cdef object array  # A view's, kept for when an equal view is made.
    cdef Py_ssize_t sweep_at
    cpdef list own_accesses(self)
    cdef bint has_conflicts(self, strand, bint writing) except -1
    cdef list add_conflicts(self, strand, bint writing, list found)
    cdef void forget(self) noexcept

@cython.final
cdef class Storage(Region):
    cdef public Layout layout
    cdef public bint shared
    cdef readonly list last_users
    cdef object holds
    cpdef Region region(self, Layout layout, Py_ssize_t offset)
    cpdef list unfinished(self, where=*)
    cpdef dissolve(self)
    cdef bint is_idle(self) noexcept
    cdef renew(self, strand)

@cython.final
cdef class Subregion(Region):
    cdef readonly Layout layout
    cdef readonly Py_ssize_t offset
    cdef object known_footprint
    cpdef bint overlaps(self, Region other) except -1

@cython.final
cdef class ManyViews:
    cdef object index, strand
    cdef dict run  # The views that `strand` has used, from the task `since` on.
    cdef long long since
    cdef Py_ssize_t crowd
    cdef bint is_alone  # Whether nothing that is indexed can conflict with `strand`.
    cdef list conflicts(self, strand, Region region, bint writing)
    cdef int note(self, User user, Region region) except -1
    cdef list accesses(self)
    cdef list users_within(self, where)
    cdef list run_accesses(self)
    cdef int end_run(self) except -1

@cython.final
cdef class ViewHistory:
    cdef Storage storage
    cdef dict known
    cdef list few
    cdef readonly ManyViews many
    cdef list add_conflicts(self, strand, Region region, bint writing, list found)
    cdef int take_up(self, Subregion region) except -1
    cdef list accesses(self)

cpdef list conflicts(strand, tuple reads, tuple writes)
cpdef int record(User user, tuple reads, tuple writes) except -1

cdef class Lease
cdef class Owner

cdef class BaseBlock:
    cdef public object segment, users, layout, array, site

@cython.final
cdef class Returns:
    cdef Lease latest
    cdef void remove(self, Lease lease, Lease later) noexcept

cdef class Lease:
    cdef public Owner owner
    cdef public BaseBlock block
    cdef public object aliases
    cdef public Py_ssize_t base
    cdef public bint settled
    cdef readonly Storage storage
    cdef readonly list buffers
    cdef Returns returns
    cdef Lease earlier
    cdef bint is_returned
    cdef bint is_orphan  # Whether its last buffer has gone, and nothing else refers to it.
    cdef char *known_address
    cdef Py_ssize_t least, most  # Once freed, it may serve other layouts whose size is in this range.
    cdef char *address(self) except? NULL
    cdef int relabel(self, Layout layout) except -1

cdef Lease obtain_lease(Owner owner, Layout layout, strand, site, bint may_wait)

@cython.final
cdef class Placed:
    cdef readonly Layout layout
    cdef readonly Py_ssize_t offset
    cdef char *address  # Of its first element. NULL unless it is in the host's memory.
    cdef object known_array, allocator, segment
    cdef Py_ssize_t start  # In the segment.
    cdef get_array(self)
    cdef Placed moved(self, Layout layout, Py_ssize_t distance)

@cython.final
cdef class Pending:
    cdef readonly object outline
    cdef Pending root, parent  # None for the output itself.
    cdef object step  # From its parent's layout to its own.
    cdef Placed found  # Under the mutex.
    cpdef Placed resolve(self)
    cdef Placed get_found(self)
    cdef Placed note(self, Placed place)

@cython.final
cdef class DynamicOutput:
    cdef readonly Lease lease
    cdef readonly Pending pending
    cdef Owner owner
    cdef Placed place
    cdef Placed reserve(self, Layout layout, site)
    cpdef publish(self, Layout smaller=*)

cdef class View:
    cdef public Lease lease
    cdef public Layout layout
    cdef public Pending pending
    cdef public object read_only, was_pending
    cdef public bint scalar
    cdef public Py_ssize_t offset
    cdef Region known_region
    cdef object known_array
    cdef object __weakref__
    cpdef place(self)
    cpdef Region region_of(self, Layout layout, Py_ssize_t offset)
    cdef Region get_region(self)
    cdef get_array(self)
    cdef Owner get_owner(self)
    cdef View view_at(self, Layout layout, Py_ssize_t offset)

cdef View new_view(kind, Lease lease, Layout layout, Py_ssize_t offset)

cdef class Dependents:
    cdef public list elements
    cdef public bint has_others
    cdef bint add(self, View element) except -1
    cdef bint any_left(self) except -1
    cdef bint may_lie_in(self, View target) except -1
    cdef bint may_lie_in_any(self, tuple regions) except -1

cdef class Owner:
    cdef public object allocator, pool
    cdef public Returns reusable
    cdef public Dependents dependents
    cdef object loaded_ops
    cdef get_ops(self)
    cdef int check_caller(self) except -1

cdef class Operator:
    cdef public Py_ssize_t arity
    cdef apply(self, tuple operands, out)
    cdef assign(self, View target, values)

cpdef watch(Lease lease)

@cython.final
cdef class Lent:
    cdef object allocator, originals
    cdef list arrays, aliases
    cdef dict copies
    cpdef list take(self)
    cpdef write_back(self, position)
    cpdef bint is_shared(self, position) except -1
    cdef copy(self, list positions)
