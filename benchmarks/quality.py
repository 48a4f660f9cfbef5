"""Each weight format's distance from transformers in float32, as a mean KL divergence on real text.

python -m benchmarks.quality [--model MODEL] [--gguf FILE ...] [--openvino FOLDER ...]

The peers run through the packages llama-cpp-python and openvino, which the project does not install.
"""

import argparse
import contextlib
from typing import Any

import numpy as np

from model_runtime.models.checkpoint import resolve
from model_runtime.models.tokenizer import load_tokenizer
from tests.decoders import mean_kl, open_decoder, run_sequence
from tests.dense import transformers_logits
from tests.resources import SMOL, real_text

NUM_TOKENS = 512


def llama_cpp_logits(file: str, tokens: list[int]) -> Any:
    from llama_cpp import Llama

    model = Llama(file, n_ctx=NUM_TOKENS, logits_all=True, verbose=False)
    model.eval(tokens)
    return np.array(model.scores[: len(tokens)])


def openvino_logits(folder: str, tokens: list[int]) -> Any:
    import openvino

    request = openvino.compile_model(f"{folder}/openvino_model.xml", "CPU").create_infer_request()
    ids = np.array([tokens])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "beam_idx": np.zeros(1, np.int32)}
    return request.infer(inputs | {"position_ids": np.arange(len(tokens))[None]})["logits"][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--weights", nargs="+", default=["fp32", "bf16", "int8", "int4"])
    parser.add_argument("--gguf", nargs="+", default=[])
    parser.add_argument("--openvino", nargs="+", default=[])
    arguments = parser.parse_args()

    path = resolve(arguments.model)
    tokens = load_tokenizer(path).pretrained.encode(real_text())[:NUM_TOKENS]
    expected = transformers_logits(path, tokens)
    for weights in arguments.weights:
        with contextlib.closing(open_decoder(path, "cpu", weights, threads=2)) as decoder:
            print(f"{weights}: {mean_kl(expected, run_sequence(decoder, tokens, chunk_sizes=[64])):.2g}")
    for file in arguments.gguf:
        print(f"{file}: {mean_kl(expected, llama_cpp_logits(file, tokens)):.2g}")
    for folder in arguments.openvino:
        print(f"{folder}: {mean_kl(expected, openvino_logits(folder, tokens)):.2g}")


if __name__ == "__main__":
    main()
