"""How closely the CPU backend follows a quantized model's own weights, and what the 8-bit caches cost.

python -m benchmarks.quantization MODEL [MODEL ...] [--cache]

The judge is the reference backend in float32. For GGUF it takes the weights that the `gguf` library decodes.
For a folder it takes those in `decoded/`, which tests/models/quantized/write.py saves.
"""

import argparse
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_runtime.models.checkpoint import resolve
from model_runtime.models.files import safetensors_paths
from model_runtime.models.tokenizer import load_tokenizer
from tests.decoders import log_softmax, mean_kl, open_decoder, run_sequence
from tests.resources import real_text

MOST_KL = 0.005


def logits_of(path: Path, tokens: list[int], *arguments: str, **options: Any) -> tuple[NDArray[Any], int]:
    """And the bytes of the weights."""
    with closing(open_decoder(path, *arguments, **options)) as decoder:
        return run_sequence(decoder, tokens, chunk_sizes=[64]), decoder.weight_bytes


def perplexity(logits: NDArray[Any], tokens: list[int]) -> float:
    return float(np.exp(-log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]].mean()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--cache", action="store_true", help="measure the caches, with float32 weights")
    options, worst = parser.parse_args(), 0.0
    for model in options.models:
        path = resolve(model)
        tokens = load_tokenizer(path).pretrained.encode(real_text()[: 8 * options.tokens])[: options.tokens]
        expected, _ = logits_of(path / "decoded" if (path / "decoded").exists() else path, tokens)
        if options.cache:
            for name, backend in ("int8", "cpu"), ("FP8", "reference"):
                logits, _ = logits_of(path, tokens, backend, small_cache=True)
                print(f"{model} with the {name} cache: mean KL {mean_kl(expected, logits):.4f}")
            continue
        logits, held_bytes = logits_of(path, tokens, "cpu", "published")
        file_bytes = sum(
            each.stat().st_size for each in (safetensors_paths(path) if path.is_dir() else [path])
        )
        worst = max(worst, divergence := mean_kl(expected, logits))
        print(
            f"{model}: mean KL {divergence:.4f} (at most {MOST_KL}) over {len(tokens)} tokens, "
            f"perplexity {perplexity(logits, tokens):.2f} against {perplexity(expected, tokens):.2f}, "
            f"{held_bytes / file_bytes:.2f} times the file's size",
            flush=True,
        )
    return int(worst > MOST_KL)


if __name__ == "__main__":
    raise SystemExit(main())
