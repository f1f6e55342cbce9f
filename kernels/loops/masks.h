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

/* A bit for each of eight elements of a mask that are side by side. */
static inline uint64_t eight_bits(const char *mask) {
    const uint64_t low = 0x7f7f7f7f7f7f7f7f, eight = load_eight(mask);
    uint64_t tops = (((eight & low) + low) | eight) & ~low;
    return tops * 0x0002040810204081 >> 56; /* The product gathers the top bits of the bytes. */
}

/* A bit for each of up to 64 elements. */
static inline uint64_t bits_of(const char *mask, Py_ssize_t n, Py_ssize_t step) {
    uint64_t bits = 0;
    if (PY_LITTLE_ENDIAN && step == 1 && n == 64) {
        for (int i = 56; i >= 0; i -= 8) bits = bits << 8 | eight_bits(mask + i);
    } else {
        for (int i = 0; i < n; i++) bits |= (uint64_t)(mask[i * step] != 0) << i;
    }
    return bits;
}

static inline int has_sixteen_in_a_row(uint64_t bits) {
    for (int shift = 1; shift < 16; shift *= 2) bits &= bits >> shift;
    return bits != 0;
}

/* Between the rows of `x` that the mask holds for, and the first `count` of the list. It goes by
   the bits that are set, or by their runs, since a branch for each would be mispredicted. */
static inline void move_masked(char *const *args, Py_ssize_t n, Py_ssize_t count,
                               const Py_ssize_t *strides, size_t size, int assigns) {
    Py_ssize_t x_step = strides[0], list_step = strides[2];
    int is_packed = x_step == (Py_ssize_t)size && list_step == (Py_ssize_t)size;
    char *item = args[2];
    for (Py_ssize_t i = 0; i < n && count; i += 64) {
        uint64_t bits = bits_of(args[1] + i * strides[1], n - i < 64 ? n - i : 64, strides[1]);
        int by_runs = is_packed && count >= 64 && has_sixteen_in_a_row(bits);
        while (by_runs && bits) {
            int start = ms_lowest_bit(bits);
            bits += (uint64_t)1 << start; /* The carry clears the run, and sets the bit after it. */
            int length = (bits ? ms_lowest_bit(bits) : 64) - start;
            char *row = args[0] + (i + start) * size;
            memcpy(assigns ? row : item, assigns ? item : row, length * size);
            bits &= bits - 1, item += length * size, count -= length;
        }
        for (; bits && count; bits &= bits - 1, item += list_step, count--) {
            char *row = args[0] + (i + ms_lowest_bit(bits)) * x_step;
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
