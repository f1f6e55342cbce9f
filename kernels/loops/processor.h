/* What a loop's runner asks of the processor and of its thread, without the GIL. */

#pragma once

#include <Python.h>
#include <fenv.h>
#include <stdint.h>

#define MS_ERRORS (FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW | FE_INVALID)

/* Returns the thread's floating-point errors, as NumPy numbers them, and clears them. */
static inline int ms_take_errors(void) {
    int raised = fetestexcept(MS_ERRORS);
    if (!raised) return 0;
    feclearexcept(MS_ERRORS);
    return !!(raised & FE_DIVBYZERO) | !!(raised & FE_OVERFLOW) << 1
        | !!(raised & FE_UNDERFLOW) << 2 | !!(raised & FE_INVALID) << 3;
}

/* A loop that fails takes the GIL to set an exception, and may still return as if it had not. */
#define ms_this_thread() ((void *)PyThreadState_Get())
#if PY_VERSION_HEX < 0x030C0000
#define ms_has_raised(thread) (((PyThreadState *)(thread))->curexc_type != NULL)
#else
#define ms_has_raised(thread) (((PyThreadState *)(thread))->current_exception != NULL)
#endif

#define ms_is_set(flag) (*(volatile int *)(flag))

#ifdef __GNUC__
#define ms_prefetch(address) __builtin_prefetch(address, 0, 2)
#define ms_lowest_bit __builtin_ctzll
#else
#define ms_prefetch(address)
static inline int ms_lowest_bit(uint64_t bits) { return bits & 1 ? 0 : 1 + ms_lowest_bit(bits >> 1); }
#endif
