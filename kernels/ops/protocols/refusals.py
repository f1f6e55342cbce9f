"""What to tell a program that asks NumPy for something that buffers can't do."""

from collections.abc import Collection, Mapping
from typing import Any

from millstream.base.errors import DTypeError
from millstream.memory.buffer import Buffer

_HARMLESS: dict[str, tuple[Any, ...]] = {
    "device": (None, "cpu"),
    "sorted": (True, False),
    "subok": (True, False),
    "where": (True,),
}
"""With these values, NumPy's keywords ask for nothing that an op doesn't do anyway."""


def no_op(name: str) -> DTypeError:
    return DTypeError(
        f"There is no op for {name}(), so it can't take a buffer. Make one of it with ms.kernel, "
        f"as in `ms.kernel({name})(buffer)`, or call it on `await buffer.numpy()`."
    )


def array_written(name: str) -> DTypeError:
    return DTypeError(
        f"{name}() can't put values from a buffer in a NumPy array, since they may not have been "
        "computed yet. Write `a = a + b` for `a += b`, or make the array a buffer: with "
        "np.zeros_like(buffer), np.zeros(shape, like=buffer) or device.wrap(array)."
    )


def in_c_order(result: object, out: object) -> Any:
    """For a call with `order="C"`, of an op that has no such option."""
    if out is not None or not isinstance(result, Buffer) or result.outline().contiguous:
        return result
    return result.copy()


def asks_for_c_order(keywords: dict[str, Any]) -> bool:
    """If so, this takes that keyword out."""
    return _is(keywords.get("order"), "C") and keywords.pop("order") == "C"


def taken_keywords(
    name: str, given: Mapping[str, object], taken: Collection[str], defaults: Mapping[str, object]
) -> dict[str, Any]:
    """The keywords that ask for something. Raises unless the op takes them all."""
    kept = {}
    for keyword, value in given.items():
        if keyword in defaults and _is(value, defaults[keyword]):
            continue
        if keyword in _HARMLESS and any(_is(value, each) for each in _HARMLESS[keyword]):
            continue
        if keyword not in taken:
            raise DTypeError(
                f"On buffers, {name}() doesn't take {keyword}={value!r}. Leave it out, or make "
                "the call inside an @ms.kernel."
            )
        kept[keyword] = value
    return kept


def _is(value: object, constant: object) -> bool:
    """Not by `==`, which for a buffer would submit a task."""
    return value is constant or (type(value) is str and value == constant)
