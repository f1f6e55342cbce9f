from millstream.kernels.plans cimport PlanCache
from millstream.streams.context cimport DeviceContext

cdef class KernelContext(DeviceContext):
    cdef readonly PlanCache plans
    cdef readonly object kernel_kinds, backed_off, recordings
