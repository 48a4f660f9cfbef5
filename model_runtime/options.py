"""How one replica runs its model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from slotwise_kernels.layers.spec import WeightFormat


class StartError(RuntimeError):
    """A model cannot be served as configured. The message is one line that names the cause."""


class AdapterError(StartError):
    """The message is for the operator. `reason` is for a client, and so names no path or source."""

    def __init__(self, reason: str, message: str | None = None) -> None:
        super().__init__(message or reason)
        self.reason = reason


@dataclass(frozen=True, slots=True, kw_only=True)
class RuntimeOptions:
    """None leaves the choice to the runtime."""

    model: str  # a Hub id, a folder, a .gguf file, or owner/repository/file.gguf
    revision: str | None = None
    kernels: Literal["auto", "cpu", "gpu", "reference"] = "auto"
    weights: WeightFormat | None = None
    ctx_size: int | None = None
    grp_attn_n: int = 1  # with grp_attn_w, bounds ctx_size
    grp_attn_w: int = 512
    slots: int | None = None
    kv_tokens: int | None = None
    step_tokens: int | None = None
    threads: int | None = None
    gpu_fraction: float = 1.0
    deterministic: bool = False
    cuda_graphs: bool = True
    reference_sampler: bool = False
    speculation: bool = True
    dump_dir: str | None = None
    chat_template: str | None = None  # a Jinja file, whose end markers end a turn
    adapters: Mapping[str, str] = field(default_factory=dict)  # name -> folder or Hub id
    adapter_memory_mb: int = 1024
