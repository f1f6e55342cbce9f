"""Packing texts of any length into batches of a few shapes.

Several texts share a row, end to end, and a mask keeps them from seeing each other. So little of a
batch is padding, and the shapes are few enough for a graph to keep a recording of each.
"""

import numpy as np

MOST_TOKENS = 256  # In one text. The model was not trained on longer ones.
MOST_TEXTS = 64  # In one batch.
BATCH_TOKENS = 512

# Narrow rows would waste too much at their ends, so they serve only where one is enough.
_NARROW = (16, 32)
_WIDE = (64, 128, MOST_TOKENS)
SHAPES = [(1, width) for width in _NARROW] + [
    (rows, width) for width in _WIDE for rows in range(1, BATCH_TOKENS // width + 1)
]


def pack(texts):
    """Make a batch of the first text, and of as many of the next as fit. Each is a list of ids.

    Returns the positions of those that it took, and an array of three planes: each token's id,
    its place in its text, and its text's number in the batch, which is -1 for padding.
    """
    width = _width(texts)
    filled = [0] * (BATCH_TOKENS // width)
    planes = np.zeros((3, len(filled), width), "int64")
    planes[2] = -1
    taken = []
    for position, ids in enumerate(texts[:MOST_TEXTS]):
        row = next((row for row, used in enumerate(filled) if used + len(ids) <= width), None)
        if row is not None:
            span = slice(filled[row], filled[row] + len(ids))
            planes[0, row, span] = ids
            planes[1, row, span] = range(len(ids))
            planes[2, row, span] = len(taken)
            filled[row] = span.stop
            taken.append(position)
    return taken, planes[:, : np.count_nonzero(filled)].copy()


def _width(texts):
    total = longest = 0
    for ids in texts[:MOST_TEXTS]:
        if total + len(ids) > BATCH_TOKENS:
            break
        total, longest = total + len(ids), max(longest, len(ids))
    else:
        if total <= _NARROW[-1]:
            return next(width for width in _NARROW if width >= total)
    return next(width for width in _WIDE if width >= longest)
