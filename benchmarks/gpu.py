"""GPU throughput beside transformers' `generate`, and the fused sampler beside a sort-based one.

`make bench-gpu`. The weights are random, in the shapes of published models, so it needs no download.
Rates are output tokens over the whole time, prompts included. `--tiny` only checks that it runs, also
in Triton's interpreter.
"""

import argparse
import gc
import queue
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
import triton
from tokenizers import Tokenizer, models
from torch import Tensor

from model_runtime.context import resolve_context
from model_runtime.engine.engine import Engine
from model_runtime.models.description import describe
from model_runtime.models.families import FAMILIES
from model_runtime.models.loading import Checkpoint
from model_runtime.models.tokenizer import ModelTokenizer
from model_runtime.models.weights import CheckpointWeights
from model_runtime.options import RuntimeOptions
from model_runtime.request import Delta, GenerationRequest
from model_runtime.settings import Settings
from model_runtime.startup import assemble_core
from slotwise_kernels.gpu.language import INTERPRETED
from slotwise_kernels.gpu.limits import count_weights
from slotwise_kernels.gpu.sampler import GpuSampler
from slotwise_kernels.sampling import Chain, Draw, Kind, Stage

DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
TEMPERATURE, TOP_P = 0.8, 0.95


def _config(family: str, vocab: int, hidden: int, inner: int, layers: int, heads: int, **rest: Any) -> Any:
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": inner}
    counts = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": min(heads, 8)}
    return transformers.AutoConfig.for_model(family, max_position_embeddings=8192, **sizes, **counts, **rest)


MODELS = {
    "llama-3-8b": partial(_config, "llama", 128_256, 4096, 14_336, 32, 32),
    "qwen3-0.6b": partial(
        _config, "qwen3", 151_936, 1024, 3072, 28, 16, head_dim=128, tie_word_embeddings=True
    ),
    "tiny": partial(_config, "llama", 64, 32, 32, 1, 1),
}
VARIANTS: dict[str, dict[str, Any]] = {
    "slotwise": {},
    "--weights int8": {"weights": "int8"},
    "--deterministic": {"deterministic": True},
    "--no-cuda-graphs": {"cuda_graphs": False},
}


@dataclass(frozen=True)
class Workload:
    streams: tuple[int, ...] = (1, 64, 256)
    prompt_tokens: int = 64
    output_tokens: int = 256
    sampler_shape: tuple[int, int] = (64, 128_256)
    repeats: int = 30  # of the short measurements
    kv_tokens: int | None = None


class ModelTensors:
    """A live transformers model as a `TensorSource`, so that both sides run the same weights."""

    def __init__(self, model: Any) -> None:
        tensors = model.state_dict()
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.read = tensors.__getitem__


def seconds(work: Callable[[], object]) -> float:
    wait = (lambda: None) if INTERPRETED else torch.cuda.synchronize
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    return statistics.median(seconds(work) for _ in range(repeats))


def as_checkpoint(model: Any) -> Checkpoint:
    spec, absent = describe(model.config.to_dict(), None)
    return Checkpoint(
        spec, CheckpointWeights(ModelTensors(model), spec, FAMILIES[spec.family], absent, "random")
    )


def numbered_words(vocab_size: int) -> ModelTokenizer:
    """Each token has a text, so that the engine's work on text is part of the measurement."""
    words = Tokenizer(models.WordLevel({f"▁{token}": token for token in range(vocab_size)}, "▁0"))
    return ModelTokenizer(transformers.TokenizersBackend(tokenizer_object=words), frozenset(), vocab_size, {})


def run_transformers(model: Any, streams: int, prompt_tokens: int, output_tokens: int) -> None:
    prompts = torch.randint(model.config.vocab_size, (streams, prompt_tokens), device=DEVICE)
    sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0}
    lengths = {"min_new_tokens": output_tokens, "max_new_tokens": output_tokens}
    result = model.generate(
        prompts, attention_mask=torch.ones_like(prompts), pad_token_id=0, **sampling, **lengths
    )
    assert result.shape == (streams, prompt_tokens + output_tokens)


def run_engine(engine: Engine, vocab_size: int, streams: int, prompt_tokens: int, output_tokens: int) -> None:
    settings = Settings(temperature=TEMPERATURE, top_p=TOP_P, ignore_eos=True, cache_prompt=False)
    context, _ = resolve_context(settings, engine.window, prompt_tokens)
    endings: queue.SimpleQueue[Delta] = queue.SimpleQueue()
    for stream in range(streams):
        request = GenerationRequest(
            request_id=str(stream),
            prompt=tuple(random.choices(range(vocab_size), k=prompt_tokens)),
            settings=settings,
            context=context,
            seed=stream,
            max_tokens=output_tokens,
            deadline=time.time() + 300,
        )
        engine.submit(request, lambda delta: endings.put(delta) if delta.finish else None)
    for _ in range(streams):
        finish = endings.get().finish
        assert finish is not None and finish.output_tokens == output_tokens, finish


def measure(name: str, run: Callable[[int, int, int], None], workload: Workload) -> list[float]:
    rates = []
    for streams in workload.streams:
        run(streams, workload.prompt_tokens, 1 if INTERPRETED else 4)
        elapsed = seconds(partial(run, streams, workload.prompt_tokens, workload.output_tokens))
        rates.append(streams * workload.output_tokens / elapsed)
    print(f"  {name:<20}" + "".join(f"{rate:>12,.1f}" for rate in rates), flush=True)
    return rates


def compare_generation(name: str, variants: list[str], workload: Workload, bytes_per_s: float) -> None:
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(MODELS[name](), dtype=torch.bfloat16).eval()
    checkpoint, tokenizer = as_checkpoint(model), numbered_words(model.config.vocab_size)
    print(f"\n{name}: output tokens/s, {workload.prompt_tokens} in and {workload.output_tokens} out")
    print(f"  {'streams':<20}" + "".join(f"{streams:>12}" for streams in workload.streams))
    rates = {"transformers": measure("transformers", partial(run_transformers, model), workload)}
    # Drafts are off: a random model's text would say nothing of how often they are right.
    options = RuntimeOptions(
        model=name,
        kernels="gpu",
        ctx_size=max(workload.prompt_tokens + workload.output_tokens, 16),
        slots=max(workload.streams),
        kv_tokens=workload.kv_tokens,
        speculation=False,
    )
    for variant in variants:
        gc.collect()  # the engine before holds nearly all of the memory
        engine = Engine(assemble_core(replace(options, **VARIANTS[variant]), checkpoint, tokenizer))
        try:
            rates[variant] = measure(variant, partial(run_engine, engine, tokenizer.vocab_size), workload)
            assert not engine.status().sampler_faults, "the reference sampler took over"
        finally:
            engine.close()
        del engine

    spec, weights = checkpoint.spec, checkpoint.weights
    unread = spec.vocab_size * spec.hidden_size if "head" in weights else 0  # the embedding table
    limit = bytes_per_s / (2 * (count_weights(spec, weights) - unread))
    ratios = (ours / theirs for ours, theirs in zip(rates["slotwise"], rates["transformers"], strict=True))
    print(f"  {'times transformers':<20}" + "".join(f"{ratio:>12.2f}" for ratio in ratios))
    print(
        f"  One stream runs at {rates['slotwise'][0] / limit:.0%} of the memory limit, {limit:,.0f} tokens/s"
    )


def sample_by_sorting(logits: Tensor) -> list[int]:
    shares, tokens = (logits / TEMPERATURE).softmax(-1).sort(descending=True)
    shares.masked_fill_(shares.cumsum(-1) - shares >= TOP_P, 0)
    drawn: list[int] = tokens.gather(-1, torch.multinomial(shares, 1)).flatten().tolist()
    return drawn


def compare_samplers(workload: Workload) -> None:
    rows, vocab_size = workload.sampler_shape
    sampler = GpuSampler(vocab_size, rows, DEVICE)
    chain = Chain((Stage(Kind.TEMPERATURE, TEMPERATURE, 0.0, 1.0), Stage(Kind.TOP_P, TOP_P)))
    draws = [Draw(row, 0, 0, chain) for row in range(rows)]
    print(f"\nSampling {rows} rows of {vocab_size:,} at top_p {TOP_P}, until the tokens are on the host")
    for name, deviation in (("peaked logits", 4.0), ("flat logits", 1.0)):
        logits = deviation * torch.randn(rows, vocab_size, device=DEVICE)
        fused = median_seconds(lambda x=logits: sampler.launch(x, draws).result(), workload.repeats)
        sort = median_seconds(partial(sample_by_sorting, logits), workload.repeats)
        print(
            f"  {name:<20}fused {fused * 1e3:.3f} ms, sorting {sort * 1e3:.3f} ms: {sort / fused:.1f} times"
        )


def memory_bytes_per_s(repeats: int) -> float:
    values = torch.ones(2**16 if INTERPRETED else 2**29, device=DEVICE)
    return values.nbytes / median_seconds(values.sum, repeats)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["llama-3-8b", "qwen3-0.6b"])
    parser.add_argument("--tiny", action="store_true", help="check that the benchmark runs")
    chosen = parser.parse_args(arguments)
    if not torch.cuda.is_available() and not (INTERPRETED and chosen.tiny):
        sys.exit(
            "This benchmark needs an NVIDIA GPU. `TRITON_INTERPRET=1` with --tiny checks it without one."
        )
    workload = Workload((1, 2), 2, 2, (1, 64), repeats=1, kv_tokens=256) if chosen.tiny else Workload()
    bytes_per_s = memory_bytes_per_s(workload.repeats)
    print(
        f"{'The interpreter' if INTERPRETED else torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"triton {triton.__version__}: memory reads at {bytes_per_s / 1e12:.2f} TB/s"
    )
    compare_samplers(workload)
    for name in ["tiny"] if chosen.tiny else chosen.models:
        compare_generation(name, ["slotwise"] if chosen.tiny else list(VARIANTS), workload, bytes_per_s)
        gc.collect()


if __name__ == "__main__":
    main()
