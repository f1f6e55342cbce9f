/* The loops of `x[mask]` and `x[mask] = values`, which move whole rows of `x`. */

#include "moves.h"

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

/* Between the rows of `x` that the mask holds for, and the first `count` of `list`.
   Eight false in a row are passed over, and eight true are one move. Otherwise each small row is
   moved, to be overwritten or thrown away if it is unwanted, since a branch would be mispredicted.
*/
static inline void move_masked(char *const *args, Py_ssize_t n, Py_ssize_t count,
                               const Py_ssize_t *strides, size_t size, int assigns) {
    char *x = args[0], *list = args[2], unwanted[16];
    const char *mask = args[1];
    Py_ssize_t x_step = strides[0], mask_step = strides[1], list_step = strides[2], i = 0, j = 0;
    int is_packed = x_step == (Py_ssize_t)size && list_step == (Py_ssize_t)size;
    while (i < n && j < count) {
        Py_ssize_t stop = i + 8 < n ? i + 8 : n;
        if (mask_step == 1 && i + 8 <= n) {
            uint64_t eight = load_eight(mask + i);
            if (!eight) {
                i += 8;
                continue;
            }
            if (eight == EIGHT_TRUE && is_packed && j + 8 <= count) {
                char *row = x + i * size, *item = list + j * size;
                memcpy(assigns ? row : item, assigns ? item : row, 8 * size);
                i += 8, j += 8;
                continue;
            }
        }
        for (; i < stop && j < count; i++) {
            int holds = mask[i * mask_step] != 0;
            char *row = x + i * x_step, *item = list + j * list_step, *targets[2] = {unwanted, row};
            if (holds | (size <= sizeof unwanted)) {
                memcpy(assigns ? targets[holds] : item, assigns ? item : row, size);
            }
            j += holds;
        }
    }
}

#define MOVE_MASKED(count, assigns)                                                    \
    switch (lengths[1]) {                                                              \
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
