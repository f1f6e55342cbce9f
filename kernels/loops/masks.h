/* The loops of `x[mask]` and `x[mask] = values`, which move whole rows of `x`. */

#include "moves.h"
#include "processor.h"

static Py_ssize_t ms_count_true(const char *mask, Py_ssize_t n, Py_ssize_t step) {
    Py_ssize_t count = 0, i = 0;
    for (; step == 1 && i + 240 <= n; i += 240) {
        uint8_t some = 0; /* A sum of bytes is vectorized best. */
        for (int j = 0; j < 240; j++) some += mask[i + j] != 0;
        count += some;
    }
    for (; i < n; i++) count += mask[i * step] != 0;
    return count;
}

/* A bit for each of up to 64 elements of a mask. */
static inline uint64_t bits_of(const char *mask, Py_ssize_t n, Py_ssize_t step) {
    const uint64_t low = 0x7f7f7f7f7f7f7f7f;
    uint64_t bits = 0;
    int i = 0;
    for (; PY_LITTLE_ENDIAN && step == 1 && i + 8 <= n; i += 8) {
        uint64_t eight = load_eight(mask + i), tops = (((eight & low) + low) | eight) & ~low;
        bits |= tops * 0x0002040810204081 >> 56 << i; /* The product gathers the top bits. */
    }
    for (; i < n; i++) bits |= (uint64_t)(mask[i * step] != 0) << i;
    return bits;
}

/* Between the rows of `x` that the mask holds for, and the first `count` of the list. It goes by
   the bits that are set, since a branch for each element would be mispredicted. */
static inline void move_masked(char *const *args, Py_ssize_t n, Py_ssize_t count,
                               const Py_ssize_t *strides, size_t size, int assigns) {
    Py_ssize_t x_step = strides[0], list_step = strides[2];
    int is_packed = x_step == (Py_ssize_t)size && list_step == (Py_ssize_t)size;
    char *item = args[2];
    for (Py_ssize_t i = 0; i < n && count; i += 64) {
        uint64_t bits = bits_of(args[1] + i * strides[1], n - i < 64 ? n - i : 64, strides[1]);
        char *first = args[0] + i * x_step;
        if (!~bits && is_packed && count >= 64) {
            memcpy(assigns ? first : item, assigns ? item : first, 64 * size);
            item += 64 * size, count -= 64;
            continue;
        }
        for (; bits && count; bits &= bits - 1, item += list_step, count--) {
            char *row = first + ms_lowest_bit(bits) * x_step;
            memcpy(assigns ? row : item, assigns ? item : row, size);
        }
    }
}

#define MOVE_MASKED(count, assigns)                                                    \
    switch (lengths[1]) {                                                              \
        case 1: move_masked(args, lengths[0], count, strides, 1, assigns); break;      \
        case 4: move_masked(args, lengths[0], count, strides, 4, assigns); break;      \
        case 8: move_masked(args, lengths[0], count, strides, 8, assigns); break;      \
        case 16: move_masked(args, lengths[0], count, strides, 16, assigns); break;    \
        default: move_masked(args, lengths[0], count, strides, lengths[1], assigns);   \
    }

/* The arrays are `x`, the mask and the list. The lengths are the mask's, a row's in bytes, and the
   list's. A list with no stride is one row, which is assigned wherever the mask holds. */
LOOP(ms_select) {
    MOVE_MASKED(lengths[2], 0)
    return 0;
}

LOOP(ms_assign) {
    Py_ssize_t count = ms_count_true(args[1], lengths[0], strides[1]);
    if (strides[2] && count != lengths[2]) {
        PyGILState_STATE state = PyGILState_Ensure();
        PyErr_Format(PyExc_ValueError, "Can't assign %zd values to the %zd places where the mask "
                     "is true. Give one for each, or one for them all.", lengths[2], count);
        PyGILState_Release(state);
        return -1;
    }
    MOVE_MASKED(count, 1)
    return 0;
}
