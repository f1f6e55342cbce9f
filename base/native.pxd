cdef extern from *:
    """
    #ifdef Py_GIL_DISABLED
    typedef PyMutex ms_mutex;
    #define ms_lock PyMutex_Lock
    #define ms_unlock PyMutex_Unlock
    #else
    /* Nothing that runs under the mutex can let go of the GIL, so the GIL is the mutex. */
    typedef char ms_mutex;
    #define ms_lock(mutex)
    #define ms_unlock(mutex)
    #endif

    #if PY_VERSION_HEX < 0x030D0000
    #define ms_clock _PyTime_GetPerfCounter
    #else
    static inline long long ms_clock(void) {
        PyTime_t now;
        PyTime_PerfCounterRaw(&now);
        return now;
    }
    #endif

    typedef struct { PyObject_HEAD char *data; } ms_array;  /* Fixed in NumPy 2's ABI. */
    #define ms_array_data(array) (((ms_array *)(array))->data)

    #define ms_new(kind, args) ((PyTypeObject *)(kind))->tp_new((PyTypeObject *)(kind), args, NULL)
    """
    ctypedef char Mutex "ms_mutex"
    void ms_lock(Mutex *mutex)
    void ms_unlock(Mutex *mutex)
    long long clock "ms_clock"() nogil
    unsigned long thread_id "PyThread_get_thread_ident"()
    char *array_data "ms_array_data"(object array)
    object ms_new(object kind, tuple args)

cdef inline new_instance(kind):
    """`kind.__new__(kind)`, without looking that method up."""
    return ms_new(kind, ())

# The one mutex of the native core. Code under it calls no Python code, creates no object that the
# garbage collector tracks, and drops no last reference, so nothing can cut in.
cdef Mutex *mutex() noexcept

cdef inline void lock() noexcept:
    ms_lock(mutex())

cdef inline void unlock() noexcept:
    ms_unlock(mutex())

cpdef tuple caller()

cpdef bint inside() noexcept
cdef void enter() noexcept
cdef void leave() noexcept
cdef void hold_back(error) noexcept
cdef void insist(function, tuple args) noexcept
cdef int raise_held() except -1
