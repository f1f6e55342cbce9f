"""A user's code, for mypy alone. Each line that must not pass has an ignore, which must be used."""

import asyncio
import concurrent.futures
from collections.abc import AsyncIterator, Iterator
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import millstream as ms


def parse(text: str, *, strict: bool = False) -> int:
    return int(text)


async def fetch(key: int, retries: int = 0) -> str:
    return str(key)


def norm(values: NDArray[Any], scale: float) -> float:
    return scale * float(np.linalg.norm(values))


def total(numbers: list[int]) -> int:
    return sum(numbers)


def lines() -> Iterator[str]:
    yield "1"


async def keys() -> AsyncIterator[int]:
    yield 1


def parse_all(texts: list[str]) -> list[int | ValueError]:
    return [int(text) if text.isdigit() else ValueError(text) for text in texts]


async def fetch_all(keys: list[int]) -> list[str]:
    return [str(key) for key in keys]


async def tasks(stream: ms.Stream, x: ms.Buffer) -> None:
    number = stream.submit(parse, "1", strict=True)
    text = stream.submit(fetch, number, retries=2)
    assert_type(number, ms.Task[int])
    assert_type(text, ms.Task[str])
    assert_type(await number, int)
    assert_type(text.result(), str)
    assert_type(await stream.run(parse, text), int)
    assert_type(await stream.run(fetch, 1, number), str)
    assert_type(await stream.run(norm, x, 2.0), float)
    assert_type(await stream.run(norm, ms.writes(x), number), float)
    assert_type(await stream.run(total, [number, number]), int)
    assert_type(await stream.run(total, ms.opaque([1])), int)
    assert_type(await stream.run(lambda: "done"), str)
    assert_type(stream.submit_threadsafe(parse, text), concurrent.futures.Future[int])
    stream.submit(ms.deferred(lambda done: done()))
    stream.submit(np.sum, x)
    done, _ = await asyncio.wait([number])
    assert_type(done, set[ms.Task[int]])

    stream.submit(parse, 1)  # type: ignore
    stream.submit(parse)  # type: ignore
    stream.submit(parse, number)  # type: ignore
    stream.submit(parse, "1", lenient=True)  # type: ignore
    stream.submit(parse("1"))  # type: ignore
    await stream.run(norm, x, "twice")  # type: ignore
    await stream.run(total, ms.opaque(["1"]))  # type: ignore
    (await text).bit_length()  # type: ignore


async def streaming(device: ms.Device) -> None:
    queue = device.queue(concurrency=2, executor="process")
    async with device.stream(pinned=True).iterate(lines()) as texts:
        assert_type(await anext(texts), str)
        async with queue.map(parse, texts) as numbers:
            assert_type(await anext(numbers), int)
    async with queue.map(fetch, keys(), ordered=False) as fetched:
        assert_type(await anext(fetched), str)
    parser = queue.batched(parse_all, max_size=8)
    assert_type(await parser("1"), int)
    assert_type(await queue.batched(fetch_all, max_size=8)(1), str)

    await parser(1)  # type: ignore
    queue.map(parse, keys())  # type: ignore
    queue.batched(parse, max_size=8)  # type: ignore
    device.queue(concurrency=2, executor="thread")  # type: ignore


async def arrays(stream: ms.Stream, x: ms.Buffer) -> None:
    assert_type(ms.ops.add(x, 1), ms.Buffer)
    assert_type(ms.ops.sum(x * 2, axis=0).max(), ms.Buffer)
    assert_type(stream.submit(ms.ops.exp, x, out=x), ms.Task[ms.Buffer])
    assert_type(await stream.run(norm, stream.submit(ms.ops.exp, x), 1), float)

    ms.ops.exp(x).upper()  # type: ignore
    ms.ops.no_such_op(x)  # type: ignore
