/* The loops that NumPy doesn't hand out: copies, casts, choices and a scalar's power. */

#pragma once

#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef int (*ms_loop)(void *, char *const *, const Py_ssize_t *, const Py_ssize_t *, void *);

#define LOOP(name)                                                                 \
    static int name(void *context, char *const *args, const Py_ssize_t *lengths,   \
                    const Py_ssize_t *strides, void *data)

/* With a constant size, the compiler makes each memcpy one move, and vectorizes the fill. */
static inline void copy_each(char *const *args, Py_ssize_t n, const Py_ssize_t *strides, size_t size) {
    const char *from = args[0];
    char *to = args[1], value[8];
    Py_ssize_t from_step = strides[0], to_step = strides[1];
    if (size <= sizeof value && from_step == 0 && to_step == (Py_ssize_t)size) {
        memcpy(value, from, size);
        for (Py_ssize_t i = 0; i < n; i++) memcpy(to + i * size, value, size);
    } else {
        for (Py_ssize_t i = 0; i < n; i++) memmove(to + i * to_step, from + i * from_step, size);
    }
}

#define EIGHT_TRUE 0x0101010101010101

static inline uint64_t load_eight(const char *mask) {
    uint64_t eight;
    memcpy(&eight, mask, 8);
    return eight;
}

/* Eight that are all true or all false are a plain copy, or nothing if they are there already. */
static inline void choose_each(char *const *args, Py_ssize_t n, const Py_ssize_t *strides, size_t size) {
    const char *condition = args[0], *choices[2] = {args[2], args[1]};
    char *to = args[3];
    Py_ssize_t condition_step = strides[0], steps[2] = {strides[2], strides[1]}, to_step = strides[3];
    for (Py_ssize_t i = 0; i < n;) {
        Py_ssize_t stop = i + 8 < n ? i + 8 : n;
        int has_eight = condition_step == 1 && i + 8 <= n;
        uint64_t eight = has_eight ? load_eight(condition + i) : 0;
        if (has_eight && (eight == 0 || eight == EIGHT_TRUE)) {
            Py_ssize_t from_step = steps[eight != 0];
            const char *from = choices[eight != 0] + i * from_step;
            if (from != to + i * to_step || from_step != to_step) {
                for (int j = 0; j < 8; j++) memmove(to + (i + j) * to_step, from + j * from_step, size);
            }
            i = stop;
        }
        for (; i < stop; i++) {
            int holds = condition[i * condition_step] != 0; /* As an index, it costs no branch. */
            memmove(to + i * to_step, choices[holds] + i * steps[holds], size);
        }
    }
}

#define BY_SIZE(each)                                       \
    switch ((size_t)data) {                                 \
        case 1: each(args, lengths[0], strides, 1); break;  \
        case 2: each(args, lengths[0], strides, 2); break;  \
        case 4: each(args, lengths[0], strides, 4); break;  \
        case 8: each(args, lengths[0], strides, 8); break;  \
        default: each(args, lengths[0], strides, (size_t)data); \
    }

/* For these two, `data` is the size of an element. */
LOOP(ms_copy) {
    if (strides[0] == (Py_ssize_t)data && strides[1] == (Py_ssize_t)data) {
        memmove(args[1], args[0], lengths[0] * (size_t)data);
    } else {
        BY_SIZE(copy_each)
    }
    return 0;
}

LOOP(ms_choose) {
    BY_SIZE(choose_each)
    return 0;
}

/* A scalar's power goes by the C library, whose last bits are not those of NumPy's loop. */
#define POWER(T, function)                                                            \
    LOOP(power_of_##T) {                                                              \
        *(T *)args[2] = function(*(const T *)args[0], *(const T *)args[1]);           \
        return 0;                                                                     \
    }
POWER(float, powf)
POWER(double, pow)

typedef uint8_t truth; /* NumPy's bool, in which any byte but zero is true. */

/* The preprocessor can't nest a list within itself, so it is here twice, in MS_CAST_TYPES' order. */
#define MS_CAST_TYPES "b1 i1 u1 i2 u2 i4 u4 i8 u8 f4 f8"
#define SOURCES(X)                                                                          \
    X(truth, 1) X(int8_t, 0) X(uint8_t, 0) X(int16_t, 0) X(uint16_t, 0) X(int32_t, 0)       \
    X(uint32_t, 0) X(int64_t, 0) X(uint64_t, 0) X(float, 0) X(double, 0)
#define TARGETS(X, A, logical)                                                              \
    X(A, truth, 1) X(A, int8_t, logical) X(A, uint8_t, logical) X(A, int16_t, logical)      \
    X(A, uint16_t, logical) X(A, int32_t, logical) X(A, uint32_t, logical)                  \
    X(A, int64_t, logical) X(A, uint64_t, logical) X(A, float, logical) X(A, double, logical)

#define CAST(A, B, logical)                                                                 \
    LOOP(cast_##A##_##B) {                                                                  \
        Py_ssize_t n = lengths[0], from_step = strides[0], to_step = strides[1];            \
        const char *from = args[0];                                                         \
        char *to = args[1];                                                                 \
        if (from_step == sizeof(A) && to_step == sizeof(B)) {                               \
            for (Py_ssize_t i = 0; i < n; i++) {                                            \
                A value = ((const A *)from)[i];                                             \
                ((B *)to)[i] = logical ? (B)(value != 0) : (B)value;                        \
            }                                                                               \
        } else {                                                                            \
            for (; n; n--, from += from_step, to += to_step) {                              \
                A value = *(const A *)from;                                                 \
                *(B *)to = logical ? (B)(value != 0) : (B)value;                            \
            }                                                                               \
        }                                                                                   \
        return 0;                                                                           \
    }
#define CASTS_FROM(A, logical) TARGETS(CAST, A, logical)
SOURCES(CASTS_FROM)

#define ENTRY(A, B, logical) cast_##A##_##B,
#define ROW(A, logical) {TARGETS(ENTRY, A, logical)},
static const ms_loop ms_casts[11][11] = {SOURCES(ROW)};
