"""Every server and model option, declared once.

Flags, keys of the config file and SLOTWISE_* variables all derive from these fields (see `config_sources`).
"""

import ipaddress
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from model_runtime.models.kind import ModelKind, checkpoint_kind
from model_runtime.options import RuntimeOptions, StartError
from slotwise_kernels.layers.spec import WeightFormat

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True, slots=True)
class Flags:
    """An option's spellings, the documented one first. Without this, its flag is its name."""

    spellings: tuple[str, ...]


def _flags(*spellings: str) -> Flags:
    return Flags(spellings)


def _automatic_if_not_positive(value: object) -> object:
    """llama-server writes "you choose" as -1 or 0."""
    return None if value in (0, -1, "0", "-1", "auto") else value


Name = Annotated[str, Field(min_length=1)]
Count = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_automatic_if_not_positive)]
Seconds = Annotated[float, Field(gt=0)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Replicas(_Section):
    """Written as `N` or `MIN:MAX`."""

    min: int = Field(default=1, ge=0)
    max: int = Field(default=1, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _read_short_form(cls, value: object) -> object:
        if isinstance(value, dict):
            return value
        bounds = [bound.strip() for bound in str(value).split(":")]
        if len(bounds) > 2 or not all(bound.isdecimal() for bound in bounds):
            raise ValueError("expected N or MIN:MAX")
        return {"min": bounds[0], "max": bounds[-1]}

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise ValueError("MIN exceeds MAX")
        return self

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min}:{self.max}"


class AdapterConfig(_Section):
    """A LoRA adapter. Written as its source alone if every tenant of the model may use it."""

    source: Name
    tenants: tuple[Name, ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_short_form(cls, value: object) -> object:
        return {"source": value} if isinstance(value, str) else value

    def allows(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants


class ModelConfig(_Section):
    """One model and its replicas."""

    model: Annotated[Name, _flags("--model", "-m", "--model-path", "-hf", "--hf-repo")] = Field(
        default=DEFAULT_MODEL, description="A Hub id, a folder, a .gguf file, or owner/repository/file.gguf."
    )
    revision: Name | None = Field(default=None, description="The Hub branch, tag or commit.")
    aliases: Annotated[tuple[Name, ...], _flags("--alias", "-a")] = Field(
        default=(), description="The model's names in the API, in place of its id."
    )
    ctx_size: Annotated[int, _flags("--ctx-size", "-c")] = Field(
        default=0, ge=0, description="The window of each request; 0 is the model's, if memory allows."
    )
    slots: Annotated[Count, _flags("--slots", "--parallel", "-np")] = Field(
        default=None, description="Requests running at once on a replica; 16 on a CPU, 256 on a GPU."
    )
    kv_tokens: Count = Field(
        default=None, description="Size of a replica's KV pool; by default from free memory."
    )
    step_tokens: Annotated[Count, _flags("--step-tokens", "--batch-size", "-b")] = Field(
        default=None, description="Most tokens in one engine step."
    )
    weights: WeightFormat | None = Field(
        default=None, description="Weight format; int8 on a CPU, bf16 on a GPU."
    )
    kernels: Literal["auto", "cpu", "gpu", "reference"] = Field(
        default="auto", description="The backend; auto takes a GPU if there is one."
    )
    threads: Annotated[Count, _flags("--threads", "-t")] = Field(
        default=None, description="Threads of a replica; by default its share of the cores allowed."
    )
    gpu_fraction: float = Field(default=1.0, gt=0, le=1, description="A replica's share of one GPU.")
    deterministic: bool = Field(default=False, description="Results on a GPU do not depend on the batch.")
    cuda_graphs: bool = Field(default=True, description="Replay decode steps from CUDA graphs.")
    reference_sampler: bool = Field(default=False, description="Sample in plain PyTorch, to find a fault.")
    speculation: bool = Field(default=True, description="Draft tokens ahead and verify them in one step.")
    dump_dir: Path | None = Field(
        default=None, description="Where sampler faults are saved for `slotwise replay`."
    )
    chat_template: Annotated[Path | None, _flags("--chat-template", "--chat-template-file")] = Field(
        default=None, description="A Jinja file, in place of the model's template."
    )
    n_predict: Annotated[int, _flags("--n-predict", "-n", "--predict", "--max-tokens")] = Field(
        default=4096,
        ge=-1,
        description="Output tokens where a request names no cap; -1 is max-output-tokens.",
    )
    max_output_tokens: int = Field(default=32768, ge=1, description="Larger caps are lowered to this.")
    request_timeout: Seconds = Field(default=600, description="Seconds that a request may live.")
    stream_interval_ms: float = Field(
        default=50, ge=0, description="After the first token, a stream sends at most one event in this time."
    )
    adapters: Annotated[dict[Name, AdapterConfig], _flags("--adapter", "--lora")] = Field(
        default={}, description="A LoRA adapter in PEFT's format, as NAME=SOURCE."
    )
    adapter_memory_mb: int = Field(default=1024, ge=1, description="Memory for loaded adapters on a replica.")
    replicas: Replicas = Field(default=Replicas(), description="N, or MIN:MAX to autoscale; MIN may be 0.")
    upscale_delay: float = Field(
        default=10, ge=0, description="Seconds of overload before a replica is added."
    )
    downscale_delay: float = Field(
        default=300, ge=0, description="Seconds of slack before a replica is drained."
    )
    stall_timeout: Seconds = Field(
        default=120, description="Seconds without progress on running work before a replica is replaced."
    )
    # Parsed `Settings` by canonical name. Each is a flag, key and variable of its own.
    defaults: dict[str, Any] = {}

    @property
    def names(self) -> tuple[str, ...]:
        """All that the API calls this model. A local path shows only its last part."""
        is_path = self.model.startswith(("/", ".", "~")) or self.model.endswith(".gguf")
        return self.aliases or ((is_path and PurePath(self.model).name) or self.model,)

    @property
    def name(self) -> str:
        """Its name in responses, metrics and usage records."""
        return self.names[0]

    @property
    def default_max_tokens(self) -> int:
        """The cap of a request that names none."""
        return self.max_output_tokens if self.n_predict < 0 else min(self.n_predict, self.max_output_tokens)

    @property
    def kind(self) -> ModelKind | None:
        """The kind of a local model, read from its files. None for a Hub id or an unreadable path.

        The Hub's cache is not asked, since it may lack the file that tells. To know the kind of any model,
        download it: `checkpoint_kind(resolve(...))`.
        """
        path = Path(self.model)
        with suppress(OSError):
            if (path / "config.json").exists() or (path.suffix.lower() == ".gguf" and not path.is_dir()):
                return checkpoint_kind(path)
        return None

    def check_kind(self, kind: ModelKind) -> None:
        """Raises StartError for what this kind of model would ignore, and so answer wrongly."""
        if kind is ModelKind.EMBEDDING and self.adapters:
            raise StartError(
                f"{self.name} is an embedding model, which takes no adapters: "
                f"remove {', '.join(self.adapters)}, or merge the weights into a model of their own"
            )

    def runtime_options(self) -> RuntimeOptions:
        self_extend = {
            key: self.defaults[key] for key in ("grp_attn_n", "grp_attn_w") if key in self.defaults
        }
        return RuntimeOptions(
            model=self.model,
            revision=self.revision,
            kernels=self.kernels,
            weights=self.weights,
            ctx_size=self.ctx_size or None,
            slots=self.slots,
            kv_tokens=self.kv_tokens,
            step_tokens=self.step_tokens,
            threads=self.threads,
            gpu_fraction=self.gpu_fraction,
            deterministic=self.deterministic,
            cuda_graphs=self.cuda_graphs,
            reference_sampler=self.reference_sampler,
            speculation=self.speculation,
            dump_dir=str(self.dump_dir) if self.dump_dir else None,
            chat_template=str(self.chat_template) if self.chat_template else None,
            adapters={name: adapter.source for name, adapter in self.adapters.items()},
            adapter_memory_mb=self.adapter_memory_mb,
            **self_extend,
        )


class ServerConfig(_Section):
    """The whole service."""

    host: Name = Field(
        default="127.0.0.1", description="Address to listen on; beyond loopback it needs keys."
    )
    port: int = Field(default=8000, ge=1, le=65535, description="Port to listen on.")
    tenants: Path | None = Field(
        default=None, description="The tenants file, which is reloaded when it changes."
    )
    api_keys: Annotated[tuple[Name, ...], _flags("--api-key")] = Field(
        default=(), repr=False, description="A key of the tenant `default`."
    )
    no_auth: bool = Field(default=False, description="Serve without keys beyond loopback.")
    cors_origins: Annotated[tuple[Name, ...], _flags("--cors-origin")] = Field(
        default=(), description="An origin whose pages may call the API, or *."
    )
    allowed_hosts: tuple[Name, ...] = Field(
        default=(), description="A Host header that a server without keys accepts besides loopback's, or *."
    )
    strict_fields: bool = Field(default=False, description="Refuse unknown request fields.")
    usage_log: Path | None = Field(
        default=None, description="Append usage records to this file, as well as the log."
    )
    ray_address: Name | None = Field(default=None, description="Deploy to this running Ray cluster.")
    ingress_replicas: Replicas = Field(default=Replicas(), description="N or MIN:MAX, on a running cluster.")
    ingress_target_requests: int = Field(
        default=128, ge=1, description="Open requests for each ingress replica that autoscaling aims at."
    )
    verbose: Annotated[bool, _flags("--verbose", "-v")] = Field(
        default=False, description="Log in detail, Ray's own messages included."
    )
    models: list[ModelConfig] = Field(default=[ModelConfig()], min_length=1)

    @property
    def has_keys(self) -> bool:
        return self.tenants is not None or bool(self.api_keys)

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @model_validator(mode="after")
    def _check_as_a_whole(self) -> Self:
        if not (self.on_loopback or self.has_keys or self.no_auth):
            raise ValueError(f"host {self.host} is open to others: give --tenants, --api-key or --no-auth")
        if self.no_auth and self.has_keys:
            raise ValueError("--no-auth contradicts --tenants and --api-key")
        if self.ingress_replicas.min < 1:
            raise ValueError("ingress-replicas cannot go below 1")
        names = Counter(name for model in self.models for name in (*model.names, *model.adapters))
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"the name {repeated[0]!r} is given to more than one model or adapter")
        return self
