"""The embedding model beside ONNX Runtime's build of it, each on one thread."""

import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
from harness import speedup

import millstream as ms

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from embeddings.checkpoint import load
from embeddings.model import Encoder
from embeddings.packing import pack

EXPORTED = "Xenova/all-MiniLM-L6-v2"


def open_session():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    path = huggingface_hub.hf_hub_download(EXPORTED, "onnx/model.onnx")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


async def compare(encoder, session, texts, tokens):
    ids = np.random.default_rng(0).integers(1000, 20_000, (texts, tokens))
    _, planes = pack(ids.tolist())
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}

    async def ours():
        return (await encoder.embed(planes).numpy())[:texts]

    def peer():
        sums = session.run(None, inputs)[0].sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    np.testing.assert_allclose(await ours(), peer(), atol=1e-4)
    work = f"embedding {texts} by {tokens} tokens, on one thread"
    return await speedup(work, ours, peer, peer_name="ONNX Runtime", rounds=11)


async def rows():
    session = open_session()
    async with ms.open_device(workers=1, blas_threads=1) as device:
        encoder = Encoder(load(), device.default_stream)
        for texts, tokens in (1, 16), (8, 64):
            yield await compare(encoder, session, texts, tokens)
