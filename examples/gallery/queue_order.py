"""Results are collected by callback from a queue, whose tasks end in any order."""

import millstream as ms


async def buggy():
    async with ms.open_device() as dev:
        decode, texts = dev.queue("decode", concurrency=2), []
        for word in ("a", "b", "c"):
            task = decode.submit(str.upper, word)
            task.add_done_callback(lambda task: texts.append(task.result()))
        await decode.synchronize()
        assert texts == ["A", "B", "C"]


async def mended():
    async with ms.open_device() as dev:
        decode = dev.queue("decode", concurrency=2)
        tasks = [decode.submit(str.upper, word) for word in ("a", "b", "c")]
        assert [await task for task in tasks] == ["A", "B", "C"]


SYMPTOM = AssertionError
