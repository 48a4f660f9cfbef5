"""Embedding and reranking on the CPU, beside sentence-transformers and ONNX Runtime, all in float32.

python -m benchmarks.embeddings [--onnx FILE] [--rounds 3]

All run in this process. Slotwise runs as its replica does, in turns. `--onnx` is the embedding model's
export, and needs the package onnxruntime, which the project does not install.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import sentence_transformers
import torch

from model_runtime.models.checkpoint import resolve
from model_runtime.models.tokenizer import read_pretrained
from model_runtime.pooling.inputs import PoolingOptions
from model_runtime.pooling.loading import load_pooling_model
from model_runtime.startup.host import allowed_cores
from serve_app.replica.embedding import CPU_TURN_TOKENS, turns_of
from tests.resources import MINILM, RERANKER, real_text

QUERY = "How is a name looked up?"
Contender = Callable[[list[str]], Any]


def slotwise(model: str, options: PoolingOptions) -> Contender:
    embedder = load_pooling_model(resolve(model), allowed_cores())

    def run(texts: list[str]) -> Any:
        rows: dict[int, Any] = {}
        for part in turns_of(texts, options, CPU_TURN_TOKENS):
            rows.update(zip(part, embedder.embed([texts[index] for index in part], options)[0], strict=True))
        return np.stack([rows[index] for index in range(len(texts))])

    return run


def onnx_runtime(file: str) -> Contender:
    """In batches of 32 by length, as sentence-transformers makes them."""
    import onnxruntime

    session, tokenizer = onnxruntime.InferenceSession(file), read_pretrained(resolve(MINILM))

    def run(texts: list[str]) -> Any:
        order, means = np.argsort([len(text) for text in texts]), []
        for first in range(0, len(texts), 32):
            batch = tokenizer([texts[index] for index in order[first : first + 32]], padding=True)
            ids, mask = np.array(batch["input_ids"]), np.array(batch["attention_mask"])
            states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[
                0
            ]
            means.append(np.einsum("bt,bth->bh", mask.astype("f"), states))
        vectors = np.concatenate(means)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return run


def compare(title: str, contenders: dict[str, Contender], texts: list[str], size: int, rounds: int) -> None:
    """Each gets `texts` in requests of `size`, one after the other."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    results = []
    for _ in range(rounds):
        for name, run in contenders.items():
            # PyTorch's thread count is one setting for the process, and a replica on our kernels makes it 1.
            torch.set_num_threads(1 if name == "Slotwise" else allowed_cores())
            time.sleep(0.5)  # the last contender's idle threads stop spinning
            run(texts[:2])
            began = time.perf_counter()
            results.append(np.concatenate([run(texts[at : at + size]) for at in range(0, len(texts), size)]))
            seconds[name].append(time.perf_counter() - began)
    for result in results:
        np.testing.assert_allclose(result.ravel(), results[0].ravel(), atol=1e-3)
    rates = {name: len(texts) / statistics.median(values) for name, values in seconds.items()}
    ours, *peers = rates.values()
    listed = ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items())
    print(f"{title}: {listed} texts a second; {ours / max(peers):.2f} times the faster peer", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--onnx")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rng, words = random.Random(0), real_text().split()
    starts = [rng.randrange(len(words) - 60) for _ in range(256)]
    texts = [" ".join(words[start : start + rng.randrange(4, 60)])[:400] for start in starts]
    embedders = {
        "Slotwise": slotwise(MINILM, PoolingOptions()),
        "sentence-transformers": sentence_transformers.SentenceTransformer(str(resolve(MINILM))).encode,
    }
    if arguments.onnx:
        embedders["ONNX Runtime"] = onnx_runtime(arguments.onnx)
    compare("256 texts a request", embedders, texts, 256, arguments.rounds)
    compare("One text a request", embedders, texts[:64], 1, arguments.rounds)
    cross = sentence_transformers.CrossEncoder(str(resolve(RERANKER)))
    rerankers = {
        "Slotwise": slotwise(RERANKER, PoolingOptions(query=QUERY)),
        "sentence-transformers": lambda documents: cross.predict([(QUERY, each) for each in documents]),
    }
    compare("Reranking 64 texts a request", rerankers, texts[:128], 64, arguments.rounds)


if __name__ == "__main__":
    main()
