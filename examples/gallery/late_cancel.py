"""A retry assumes that `cancel()` stopped the first attempt, which may have started already."""

import trio

import millstream as ms


async def pay_once(*, trust_cancel):
    payments = []
    async with ms.open_device() as dev:
        first = dev.stream("primary").submit(payments.append, 100)
        await trio.sleep(0)
        if first.cancel() or trust_cancel:
            dev.stream("fallback").submit(payments.append, 100)
    assert payments == [100]


async def buggy():
    await pay_once(trust_cancel=True)


async def mended():
    await pay_once(trust_cancel=False)


SYMPTOM = AssertionError
