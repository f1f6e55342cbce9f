"""The functions that the benchmarks send to other processes, which import only this."""


def count(limit):
    total = 0
    for number in range(limit):
        total += number
    return total


def same(value):
    return value


def doubled(array):
    return array * 2


def doubled_into(array, out):
    import numpy as np

    np.multiply(array, 2, out=out)
