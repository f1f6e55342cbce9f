cimport cython

from millstream.base.sites cimport caller
from millstream.kernels.context cimport KernelContext
from millstream.kernels.definition cimport Definition
from millstream.kernels.plans cimport Binding, PlanCache
from millstream.memory.elements cimport Elements
from millstream.memory.history cimport Region
from millstream.memory.lease cimport Lease
from millstream.streams.context cimport BaseStream
from millstream.streams.engine.node cimport Outcome
from millstream.streams.engine.work cimport Work

cdef object Buffer, _KERNEL, _SPOT
cdef Py_ssize_t _MOST_OPERANDS

cdef class Launch(Work):
    cdef Binding _binding
    cdef tuple _arrays
    cdef object _lending, _x, _y, _out

@cython.locals(work=Launch)
cdef Launch _new_launch(Binding binding, tuple arrays, out, reads, writes, lending)

cdef class Launcher(Definition):
    pass

@cython.locals(outcome=Outcome)
cpdef launch_task(Definition kernel, stream, tuple args, dict attributes, site, PlanCache plans)

@cython.locals(x=Elements, y=Elements, target=Elements, context=KernelContext, stream=BaseStream)
@cython.locals(key=tuple, arrays=tuple, reads=tuple, lease=Lease, binding=Binding)
cdef _relaunch(
    Definition kernel, tuple args, out, given, dict attributes, site, PlanCache plans, Outcome outcome
)

@cython.locals(region=Region)
cdef bint _shares_storage(Region out, tuple reads) except -1
