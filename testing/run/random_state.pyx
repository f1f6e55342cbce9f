"""Copies the state of a `random.Random` whole. See `random_state.pyi`."""

from cpython.object cimport PyObject
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

import _random

cdef struct State:  # What follows the object's header.
    int index
    uint32_t words[624]

cdef bint is_known = 0 <= _random.Random.__basicsize__ - sizeof(PyObject) - sizeof(State) < 8


def get_state(generator):
    if not (is_known and isinstance(generator, _random.Random)):
        return generator.getstate()
    return (<char *><PyObject *>generator + sizeof(PyObject))[:sizeof(State)], generator.gauss_next


def set_state(generator, state):
    if not (is_known and isinstance(generator, _random.Random)):
        generator.setstate(state)
        return
    cdef bytes words
    words, generator.gauss_next = state
    memcpy(<char *><PyObject *>generator + sizeof(PyObject), <char *>words, sizeof(State))
