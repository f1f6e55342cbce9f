import gc

import pipeline
import pytest

import millstream as ms


async def test_the_pipeline_stores_every_item_and_holds_only_those_in_flight(monkeypatch):
    monkeypatch.setattr(pipeline, "IN_FLIGHT", 8)
    store, objects = pipeline.Store(), {}

    def numbers():
        for number in range(1500):
            assert number - store.items <= 8
            if number in (300, 1499):
                gc.collect()
                objects[number] = len(gc.get_objects())
            yield number

    async with ms.open_device() as device:
        await pipeline.process(device, numbers(), store)
    assert store.items == 1500
    assert store.total == pytest.approx(15 * pipeline.SAMPLES * sum(n * n for n in range(100)))
    # What is in flight varies, but keeping anything of each task would add several times this.
    assert objects[1499] - objects[300] < 4000
