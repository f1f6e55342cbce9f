"""A timeout leaves a scope before anyone looks at a failed task, whose error is only logged."""

import trio

import millstream as ms


def write_checkpoint():
    raise OSError("No space left on device")


async def buggy():
    async with ms.open_device() as dev:
        with trio.move_on_after(1):
            async with ms.scope():
                dev.stream("disk").submit(write_checkpoint)
                await trio.sleep_forever()  # Train until the time is up.


async def mended():
    errors = []
    async with ms.open_device() as dev:
        with trio.move_on_after(1):
            async with ms.scope():
                task = dev.stream("disk").submit(write_checkpoint)
                task.add_done_callback(lambda task: errors.append(task.exception()))
                await trio.sleep_forever()
    assert isinstance(errors[0], OSError)


SYMPTOM = OSError
