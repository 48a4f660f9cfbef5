"""The server's options, and those of a model that the runtime does not read. To add one, add a field."""

import ipaddress
from collections import Counter
from contextlib import suppress
from dataclasses import field, fields
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.dataclasses import dataclass

from model_runtime.errors import StartError
from model_runtime.models.kind import ModelKind, checkpoint_kind
from model_runtime.options import RuntimeOptions, SharedOptions, option
from serve_app.config.database_url import NO_DATABASE, DatabaseUrl
from serve_app.config.price import Price

VALIDATION = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
Name = Annotated[str, Field(min_length=1)]


class _Section(BaseModel):
    model_config = VALIDATION | ConfigDict(frozen=True)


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


@dataclass(frozen=True, kw_only=True, config=VALIDATION)
class ModelConfig(SharedOptions):
    """One model and its replicas."""

    aliases: tuple[Name, ...] = option(
        (), "A name in the API. The first appears in responses, metrics and usage records.", "--alias -a",
        unset="the id, or a path's last part",
    )  # fmt: skip
    adapters: dict[Name, AdapterConfig] = option(
        {}, "A [LoRA adapter](models.md#adapters) in PEFT's format, as `NAME=SOURCE`.", "--adapter --lora"
    )
    price: Price | None = option(
        None, "What a million tokens [cost](usage.md#prices), as `prompt=X,cached=X,output=X`.", unset="free"
    )
    n_predict: int = option(
        4096, "Output tokens where a request names no cap; -1 is `--max-output-tokens`.",
        "--n-predict -n --predict --max-tokens", ge=-1,
    )  # fmt: skip
    max_output_tokens: int = option(32768, "Larger caps are lowered to this.", ge=1)
    max_prompt_tokens: int = option(
        2**20, "The longest prompt that is [read through shifts](conversations.md).", ge=1, lt=2**30
    )
    max_image_tokens: int = option(4096, "A larger [picture](images.md) is scaled down to about this.", ge=64)
    request_timeout: float = option(600, "Seconds that a request may live.", gt=0)
    stream_interval_ms: float = option(
        50,
        "The time between a stream's batches of events, with 5 to 7 streams on a replica. With more it "
        "doubles, and with fewer it shrinks, to a fifth for a lone stream.",
        ge=0,
    )
    replicas: Replicas = option(
        Replicas(), "`N`, or `MIN:MAX` to [autoscale](cluster.md#autoscaling). `MIN` may be 0."
    )
    upscale_delay: float = option(10, "Seconds of overload before a replica is added.", ge=0)
    downscale_delay: float = option(300, "Seconds of slack before a replica is drained.", ge=0)
    stall_timeout: float = option(
        120, "Seconds without progress before a replica is [replaced](cluster.md#health-and-failover).", gt=0
    )
    cache_type_k: str | None = option(
        None, "As in llama-server. A quantized type, such as `q8_0`, gives the 8-bit cache, for values too.",
        "--cache-type-k -ctk",
    )  # fmt: skip
    # Defaults for requests, by their names in `Settings`, which declares each as an option of its own.
    defaults: dict[str, Any] = field(default_factory=dict)

    @model_validator(mode="after")
    def _check_ranks(self) -> Self:
        if self.tensor_parallel_size > 1 and self.gpu_fraction < 1:
            raise ValueError("each rank of tensor-parallel-size takes a whole GPU, so gpu-fraction must be 1")
        return self

    @property
    def gpus(self) -> float:
        """Of one replica, if it uses any."""
        return self.tensor_parallel_size * self.gpu_fraction

    @property
    def names(self) -> tuple[str, ...]:
        """The model's names in the API. A local path shows only its last part."""
        is_path = self.model.startswith(("/", ".", "~")) or self.model.endswith(".gguf")
        return self.aliases or ((is_path and PurePath(self.model).name) or self.model,)

    @property
    def name(self) -> str:
        """Its name in responses, metrics and usage records."""
        return self.names[0]

    @property
    def default_max_tokens(self) -> int:
        """The most output tokens of a request that sets no limit of its own."""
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
        """Refuse options that a model of this kind would silently ignore."""
        if kind is not ModelKind.GENERATING and self.adapters:
            raise StartError(
                f"{self.name} is {kind.noun}, which takes no adapters: "
                f"remove {', '.join(self.adapters)}, or merge the weights into a model of their own"
            )
        if kind is not ModelKind.GENERATING and self.draft_model:
            raise StartError(f"{self.name} is {kind.noun}, which has no use for --draft-model")
        if kind is not ModelKind.GENERATING and self.tensor_parallel_size > 1:
            raise StartError(f"{self.name} is {kind.noun}, so only --tensor-parallel-size 1 works")

    def runtime_options(self) -> RuntimeOptions:
        values = {shared.name: getattr(self, shared.name) for shared in fields(SharedOptions)}
        values |= {key: self.defaults[key] for key in ("grp_attn_n", "grp_attn_w") if key in self.defaults}
        values["ctx_size"] = self.ctx_size or None
        if (self.cache_type_k or "").lower().startswith(("q", "iq")):
            values["kv_cache_dtype"] = "int8"
        return RuntimeOptions(**values, adapters={name: each.source for name, each in self.adapters.items()})


@dataclass(frozen=True, kw_only=True, config=VALIDATION)
class ServerConfig:
    """The whole service."""

    host: Name = option(
        "127.0.0.1", "Address to listen on. Beyond loopback it needs `--tenants`, `--api-key` or `--no-auth`."
    )
    port: int = option(8000, "Port to listen on.", ge=1, le=65535)
    grpc_port: int | None = option(
        None,
        "Also answer [Triton's gRPC protocol](triton.md#grpc) on this port.",
        ge=1,
        le=65535,
        unset="off",
    )
    tenants: Path | None = option(None, "The [tenants file](tenants.md), which is reloaded when it changes.")
    api_keys: tuple[Name, ...] = option(
        (),
        "A key of the tenant `default`, or its `sha256:` hash. "
        "Other users of the machine can read a command line, so prefer the variable or the hash.",
        "--api-key", repr=False,
    )  # fmt: skip
    no_auth: bool = option(False, "Serve without keys beyond loopback.")
    cors_origins: tuple[Name, ...] = option(
        (), "An origin whose pages may call the API, or `*`.", "--cors-origin"
    )
    allowed_hosts: tuple[Name, ...] = option(
        (),
        "A [`Host` header](api.md#browsers) that a server without keys accepts besides loopback's, or `*`.",
    )
    allowed_media_hosts: tuple[Name, ...] = option(
        (), "A host from which [pictures are fetched](images.md#urls): `NAME`, `*.NAME` or `NAME:PORT`.",
        "--allowed-media-hosts --allowed-media-domains",
    )  # fmt: skip
    strict_fields: bool = option(False, "Refuse unknown request fields.")
    max_connections: int = option(
        4096, "Open [connections](api.md#connections), if the limit on open files allows so many.", ge=8
    )
    client_timeout: float = option(
        30, "Seconds that a client may [stall](api.md#connections) while it sends or reads.", gt=0
    )
    body_memory_mb: int = option(
        512,
        "MiB of an ingress for [requests and responses](tenants.md#shares-of-an-ingress). "
        "Stored conversations may take a quarter more.",
        ge=16,
    )
    ingress_share: float = option(
        0.25,
        "Cores that [heavy inputs](tenants.md#shares-of-an-ingress) may take in an ingress "
        "while another tenant is active.",
        gt=0,
    )
    log_format: Literal["text", "json"] = option(
        "text", "With `json`, each [log line](operations.md#logs) is an object."
    )
    log_file: Path | None = option(None, "Append warnings and errors to this file, as well as the log.")
    usage_log: Path | None = option(None, "Append usage records to this file, as well as the log.")
    database: DatabaseUrl | None = option(
        None,
        "The [database](usage.md#the-database): `postgresql://USER@HOST/NAME`, `sqlite:///PATH` or `none`.",
        unset="a SQLite file of this server's own; on a cluster, none", repr=False,
    )  # fmt: skip
    usage_retention_days: int = option(
        90,
        "Days that the database keeps each request's record. Daily totals are kept for good.",
        ge=1,
        le=36500,
    )
    file_storage_mb: int = option(
        2000, "MiB of [files](batches.md#limits) for each tenant that names no limit of its own.", ge=1
    )
    response_retention_days: int = option(
        30, "Days that the database [keeps the text](responses.md#stored-responses) of responses; 0 is none.",
        ge=0, le=36500,
    )  # fmt: skip
    response_storage_mb: int = option(
        1000, "MiB of stored responses for each tenant. Beyond it, its oldest are deleted.", ge=1
    )
    ray_address: Name | None = option(
        None, "Deploy to this [running cluster](cluster.md#a-running-cluster).", unset="an embedded Ray"
    )
    ingress_replicas: Replicas = option(Replicas(), "`N` or `MIN:MAX`, on a running cluster.")
    ingress_target_requests: int = option(128, "Open requests per ingress that autoscaling aims at.", ge=1)
    verbose: bool = option(False, "Log in detail, and keep embedded Ray's log folder.", "--verbose -v")
    models: Annotated[list[ModelConfig], Field(min_length=1)] = field(default_factory=lambda: [ModelConfig()])

    @property
    def model_names(self) -> list[str]:
        """Every name that a request may give as its `model`: those of the models and of their adapters."""
        return [name for model in self.models for name in (*model.names, *model.adapters)]

    @property
    def has_keys(self) -> bool:
        return self.tenants is not None or bool(self.api_keys)

    @property
    def has_database(self) -> bool:
        """The embedded server's default counts only once `slotwise serve` has filled it in."""
        return self.database not in (None, NO_DATABASE)

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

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
        if self.grpc_port == self.port:
            raise ValueError("grpc-port must differ from port")
        if self.ingress_replicas.min < 1:
            raise ValueError("ingress-replicas cannot go below 1")
        names = Counter(self.model_names)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"the name {repeated[0]!r} is given to more than one model or adapter")
        return self
