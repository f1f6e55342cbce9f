cimport cython

from millstream.base cimport native

cdef extern from "frameobject.h":
    """
    #define ms_code_of(frame) ((PyObject *)PyFrame_GetCode((PyFrameObject *)(frame)))
    #define ms_offset_of(frame) PyFrame_GetLasti((PyFrameObject *)(frame))
    """
    object ms_code_of(object frame)
    int ms_offset_of(object frame)

    ctypedef class types.CodeType [object PyCodeObject, check_size ignore]:
        cdef object co_filename

    ctypedef class types.FrameType [object PyObject, check_size ignore]:
        @property
        cdef inline CodeType f_code(self):
            return <CodeType>ms_code_of(self)

        @property
        cdef inline int f_lasti(self) noexcept:
            return ms_offset_of(self)

cdef dict _in_library
cdef list _recent
cdef int _REMEMBERED
cdef object _frame_at

@cython.locals(frame=FrameType, code=CodeType, offset=cython.int, place=cython.int, site=tuple)
cpdef tuple caller()
