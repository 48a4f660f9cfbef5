"""The options that the runtime reads. To add one, add a field to `SharedOptions`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from slotwise_kernels.layers.spec import WeightFormat
from slotwise_kernels.layers.splitting import MAX_RANKS

NO_DRAFT_MODEL = "none"


def option(default: Any, help: str, flags: str = "", **details: Any) -> Any:
    """Declare a dataclass field as an option: a flag, a variable, a config key and a row in the docs.

    `help` is Markdown. `flags` lists the spellings, the usual one first; by default it is --the-field-name.
    `details` are limits, under pydantic's names (`ge`, `gt`, `le`, `min_length`), and any of:
      unset="..."  says what happens by default, where the default value does not show it
      auto=True    reads -1, 0 and "auto" as None, as llama-server does
      repr=False   keeps a secret out of logs and errors
    """
    value: Any = {"default_factory": default.copy} if isinstance(default, dict) else {"default": default}
    return field(**value, repr=details.pop("repr", True), metadata={"help": help, "flags": flags, **details})


@dataclass(frozen=True, kw_only=True)
class SharedOptions:
    """The options that the server's `ModelConfig` hands to the runtime. None leaves it the choice."""

    model: str = option(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "The [model](models.md): a Hub id, a folder, a `.gguf` file, or one on the Hub as "
        "`owner/repository:Q4_K_M` or `owner/repository/file.gguf`.",
        "--model -m --model-path -hf --hf-repo", min_length=1,
    )  # fmt: skip
    revision: str | None = option(None, "The Hub branch, tag or commit.", min_length=1)
    ctx_size: int | None = option(
        0,
        "The window of each request. Beyond the model's, it needs [Self-Extend](context.md#self-extend).",
        "--ctx-size -c", ge=0, unset="0, which is the model's window if memory allows",
    )  # fmt: skip
    slots: int | None = option(
        None, "Requests running at once on a replica.", "--slots --parallel -np",
        ge=1, auto=True, unset="16 on a CPU, 256 on a GPU",
    )  # fmt: skip
    kv_tokens: int | None = option(
        None, "Size of a replica's KV pool, which its slots share. At least one window and 32 tokens.",
        ge=1, auto=True, unset="from free memory",
    )  # fmt: skip
    kv_offload_mb: int = option(
        0,
        "Main memory of a GPU replica for [cached blocks](conversations.md#a-cache-that-outlasts-the-pool).",
        ge=0,
    )
    kv_offload_dir: Path | None = option(
        None,
        "A folder for cached blocks, which survive a restart there. Treat it as users' text.",
        unset="none",
    )
    kv_offload_dir_mb: int = option(20000, "MiB of that folder for each replica.", ge=1)
    step_tokens: int | None = option(
        None, "Most tokens in one engine step. At least `--slots`.", "--step-tokens --batch-size -b",
        ge=1, auto=True, unset="256 on a CPU, 2,048 on a GPU, or twice the slots if more",
    )  # fmt: skip
    weights: WeightFormat | None = option(
        None, "The [weights' format](quantization.md); `fp8` needs a GPU.",
        unset="`published` for a quantized model; otherwise `int8` on a CPU, `bf16` on a GPU",
    )  # fmt: skip
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "int8"] = option(
        "auto",
        "Any but `auto` gives the [8-bit cache](quantization.md#the-8-bit-cache) of the device.",
    )
    kernels: Literal["auto", "cpu", "gpu", "reference"] = option(
        "auto", "The backend: `auto` takes a GPU if there is one, and `reference` is plain PyTorch."
    )
    threads: int | None = option(
        None, "Threads of a replica, at most one a core.", "--threads -t", ge=1, auto=True,
        unset="the cores allowed; on embedded Ray, divided by the `MAX` of `--replicas`",
    )  # fmt: skip
    tensor_parallel_size: int = option(
        1, "GPUs of one node that [share each replica's model](parallel.md).", "--tensor-parallel-size -tp",
        ge=1, le=MAX_RANKS,
    )  # fmt: skip
    gpu_fraction: float = option(1.0, "A replica's share of one GPU.", gt=0, le=1)
    deterministic: bool = option(False, "Results on a GPU [do not depend on the batch](gpu.md#determinism).")
    cuda_graphs: bool = option(True, "Replay decode steps from CUDA graphs.")
    reference_sampler: bool = option(False, "Sample in plain NumPy, to find a fault.")
    speculation: bool = option(True, "Draft tokens ahead and verify them in one step.")
    draft_model: str | None = option(
        None,
        "A smaller model of the same vocabulary, which [drafts](engine.md#a-draft-model) for this one. "
        "By default the checkpoint's own multi-token head does, if it has one; `none` leaves that unloaded.",
        "--draft-model --model-draft -md", min_length=1,
    )  # fmt: skip
    dump_dir: Path | None = option(None, "Where sampler faults are saved for `slotwise replay`.")
    chat_template: Path | None = option(
        None,
        "A Jinja file, whose [end markers](models.md#end-of-a-turn) end a turn. "
        "On a cluster, the nodes of the ingress and of the model's replicas need it.",
        "--chat-template --chat-template-file", unset="the model's",
    )  # fmt: skip
    images: bool = option(
        True, "Load the vision tower of a model that has one, and take [pictures](images.md)."
    )
    adapter_memory_mb: int = option(1024, "Memory for loaded adapters on a replica.", ge=1)


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(SharedOptions):
    """How one replica runs its model. `ModelConfig.runtime_options` derives the fields below."""

    ctx_size: int | None = None  # None in place of the option's 0
    grp_attn_n: int = 1  # the default Self-Extend settings of requests, which bound ctx_size
    grp_attn_w: int = 512
    adapters: Mapping[str, str] = field(default_factory=dict)  # name -> folder or Hub id
