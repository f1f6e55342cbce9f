from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.contextvars cimport PyContext_CopyCurrent, get_value
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uintptr_t

cdef extern from *:
    """
    #if PY_VERSION_HEX < 0x030D0000
    #define ms_clock() _PyTime_GetPerfCounter()
    #else
    static inline long long ms_clock(void) { PyTime_t now; PyTime_PerfCounterRaw(&now); return now; }
    #endif

    #ifdef Py_GIL_DISABLED
    #define ms_thread_of(local, name) PyObject_GetAttr(local, name)
    #define ms_holder(latch) _Py_atomic_load_uintptr(latch)
    #define ms_vacate(latch) _Py_atomic_store_uintptr(latch, 0)
    static inline uintptr_t ms_claim(uintptr_t *latch, uintptr_t id) {
        uintptr_t found = 0;
        return _Py_atomic_compare_exchange_uintptr(latch, &found, id) ? id : found;
    }
    #else
    /* The GIL makes these atomic, and guards the answer that was given to the latest thread. */
    #define ms_holder(latch) (*(latch))
    #define ms_vacate(latch) (*(latch) = 0)
    static inline uintptr_t ms_claim(uintptr_t *latch, uintptr_t id) {
        return *latch ? *latch : (*latch = id);
    }
    static inline PyObject *ms_thread_of(PyObject *local, PyObject *name) {
        static uint64_t latest;
        static PyObject *answer;
        uint64_t asking = PyThreadState_Get()->id;
        if (asking != latest) {
            PyObject *found = PyObject_GetAttr(local, name), *old = answer;
            if (!found) return NULL;
            answer = Py_NewRef(found), latest = asking;
            Py_XDECREF(old);
            return found;
        }
        return Py_NewRef(answer);
    }
    #endif
    """
    long long ms_clock()
    object ms_thread_of(object local, object name)
    uintptr_t ms_claim(uintptr_t *latch, uintptr_t id)
    uintptr_t ms_holder(uintptr_t *latch)
    void ms_vacate(uintptr_t *latch)

cdef enum:
    IS_COMPILED = 1

cdef inline long long clock() noexcept:
    return ms_clock()

cdef inline unsigned long thread_id() noexcept:
    return PyThread_get_thread_ident()

cdef inline copy_context():
    return PyContext_CopyCurrent()

cdef inline value_of(variable):
    return get_value(variable)

cdef inline thread_of(local):
    return ms_thread_of(local, "thread")

cdef inline new_latch():
    return bytearray(sizeof(uintptr_t))

cdef inline uintptr_t claim(latch, key, uintptr_t id) noexcept:
    return ms_claim(<uintptr_t *>PyByteArray_AS_STRING(latch), id)

cdef inline uintptr_t holder(latch, key) noexcept:
    return ms_holder(<uintptr_t *>PyByteArray_AS_STRING(latch))

cdef inline void vacate(latch, key) noexcept:
    ms_vacate(<uintptr_t *>PyByteArray_AS_STRING(latch))
