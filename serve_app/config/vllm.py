"""vLLM's flags that are not simply another name for one of ours.

Each gives one of our options, or is passed over with a notice, or is refused with the name of what to use.
"""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

Translate = Callable[[object], tuple[str, object] | None]
"""From a flag's value to one of our keys and its value.

None asks for the notice. Raises ValueError to refuse.
"""


class Flags(NamedTuple):
    shape: Literal["value", "switch", "list"]
    spellings: str  # commas part the flags, and spaces the spellings of one
    help: str  # the notice, or the reason for a refusal
    translate: Translate | None = None
    refuses: bool = False


def _same_as(key: str, shape: Literal["value", "list"], spellings: str) -> Flags:
    return Flags(shape, spellings, f"the same as --{key}", lambda raw: (key, raw))


def _refused(
    shape: Literal["value", "switch"], spellings: str, reason: str, unless: str | None = None
) -> Flags:
    def refuse(raw: object) -> None:
        if raw is not False and str(raw) != unless:
            raise ValueError(reason)

    return Flags(shape, spellings, reason, refuse, refuses=True)


def _tokens(key: str, spellings: str) -> Flags:
    def translate(raw: object) -> tuple[str, object]:
        """vLLM reads 32k as 32,000 and 32K as 32,768."""
        if short := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", str(raw)):
            return key, int(float(short[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[short[2]])
        return key, 0 if str(raw) in ("-1", "auto") else raw

    return Flags("value", spellings, f"the same as --{key}", translate)


def _dtype(raw: object) -> tuple[str, object] | None:
    if raw in ("float", "float32"):
        return "weights", "fp32"
    if raw not in ("auto", "bfloat16", "half", "float16"):
        raise ValueError("it should be auto, bfloat16, float16 or float32")
    return None


FLAGS = (
    _tokens("ctx-size", "--max-model-len"),
    _tokens("step-tokens", "--max-num-batched-tokens"),
    _same_as("slots", "value", "--max-num-seqs"),
    _same_as("alias", "list", "--served-model-name"),
    _same_as("adapter", "list", "--lora-modules"),
    _same_as("cors-origin", "value", "--allowed-origins"),
    Flags("switch", "--enforce-eager", "the same as --no-cuda-graphs", lambda raw: ("no-cuda-graphs", raw)),
    Flags(
        "switch",
        "--no-enable-prefix-caching",
        "the same as --no-cache-prompt",
        lambda raw: ("no-cache-prompt", raw),
    ),
    Flags("value", "--dtype", "a GPU computes in bfloat16; float32 gives --weights fp32", _dtype),
    Flags(
        "value",
        "--generation-config",
        "requests start from a --preset; auto gives --preset model",
        lambda raw: ("preset", "model") if raw == "auto" else None,
    ),
    Flags(
        "value",
        "--quantization -q",
        "a checkpoint names its own scheme; to quantize at load, use --weights",
    ),
    Flags(
        "value",
        "--gpu-memory-utilization",
        "a replica takes what is free of its --gpu-fraction; see --kv-tokens",
    ),
    Flags("switch", "--enable-lora", "naming an --adapter is enough"),
    Flags(
        "value", "--max-loras, --max-lora-rank, --max-cpu-loras", "--adapter-memory-mb bounds the adapters"
    ),
    Flags(
        "switch",
        "--enable-prefix-caching, --enable-chunked-prefill, --enable-auto-tool-choice, "
        "--enable-prompt-tokens-details, --async-scheduling",
        "it is always on",
    ),
    Flags("value", "--tool-call-parser, --reasoning-parser", "the format is found from the chat template"),
    Flags(
        "switch", "--trust-remote-code", "a checkpoint's code is never run, and no supported family needs it"
    ),
    Flags(
        "value", "--task, --runner, --convert, --load-format, --tokenizer-mode", "the checkpoint decides that"
    ),
    Flags(
        "value",
        "--block-size, --swap-space, --guided-decoding-backend, --distributed-executor-backend, "
        "--compilation-config, --scheduling-policy, --chat-template-content-format, --max-logprobs",
        "the runtime has one way to do that",
    ),
    Flags(
        "switch",
        "--disable-log-requests, --disable-log-stats, --disable-uvicorn-access-log",
        "each request logs one usage record, and never its text",
    ),
    Flags("value", "--uvicorn-log-level", "use --verbose for more"),
    Flags("value", "--speculative-config", "drafts come from the context, and from a --draft-model"),
    Flags("value", "--limit-mm-per-prompt", "a request may have 64 pictures, or none with --no-images"),
    _refused("value", "--pipeline-parallel-size -pp", "use --tensor-parallel-size, within one node", "1"),
    _refused("value", "--data-parallel-size -dp", "use --replicas", "1"),
    _refused("value", "--download-dir, --hf-token", "use the variables HF_HUB_CACHE and HF_TOKEN"),
    _refused(
        "value",
        "--tokenizer, --hf-overrides, --rope-scaling",
        "edit the files in a copy of the model's folder",
    ),
    _refused("value", "--override-generation-config", "each setting has a flag, such as --temperature"),
    _refused(
        "value", "--cpu-offload-gb", "all weights lie on the devices; --weights makes them smaller", "0"
    ),
    _refused("value", "--ssl-keyfile, --ssl-certfile", "end TLS at a load balancer"),
)
