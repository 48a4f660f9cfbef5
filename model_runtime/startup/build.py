"""From options to a running engine."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path

from model_runtime.engine.adapters import AdapterStore
from model_runtime.engine.core import EngineConfig, EngineCore
from model_runtime.engine.engine import Engine
from model_runtime.errors import StartError
from model_runtime.models.adapters.files import check_local_adapters
from model_runtime.models.adapters.lora import read_adapter
from model_runtime.models.checkpoint import resolve
from model_runtime.models.loading import Checkpoint, open_checkpoint
from model_runtime.models.tokenizer import ModelTokenizer, load_bare_tokenizer, read_chat_template
from model_runtime.options import RuntimeOptions
from model_runtime.sampling.self_check.backends import sample_function
from model_runtime.sampling.self_check.guard import SamplerGuard
from model_runtime.startup import host, sizing
from model_runtime.startup.backends import check_ranks, choose_kernels, default_weights, open_decoder
from model_runtime.startup.draft import open_draft_head, open_draft_model, wants_head
from model_runtime.startup.offload import open_tiers
from model_runtime.startup.pools import CacheShape, choose_pools
from model_runtime.startup.vision import GPU_TOWER_BYTES, load_tower
from model_runtime.text.vocabulary import Vocabulary
from slotwise_kernels.backend import BackendError, Decoder, DecoderOptions
from slotwise_kernels.layers.spec import Adapter
from slotwise_kernels.progress import Progress, no_progress

logger = logging.getLogger(__name__)


def start_engine(options: RuntimeOptions, progress: Progress = no_progress) -> Engine:
    """Raises StartError if the model cannot be served as configured."""
    return Engine(build_core(options, progress))


def build_core(options: RuntimeOptions, progress: Progress = no_progress) -> EngineCore:
    """An engine without its thread. The caller closes it."""
    choose_kernels(options)  # a refusal should not wait for a download
    check_local_adapters(options.adapters, options.model)
    chat_template = read_chat_template(options.chat_template)
    path = resolve(options.model, options.revision, progress)
    checkpoint = open_checkpoint(path, options.ctx_size)
    return assemble_core(options, checkpoint, load_bare_tokenizer(path, chat_template), progress, path)


def assemble_core(
    options: RuntimeOptions,
    checkpoint: Checkpoint,
    tokenizer: ModelTokenizer,
    progress: Progress = no_progress,
    path: Path | None = None,
) -> EngineCore:
    """Like `build_core`, for a model that is already open. A vision tower is read from `path`."""
    kernels = choose_kernels(options)
    on_gpu = kernels == "gpu" and host.has_gpu()
    spec, ranks = checkpoint.spec, options.tensor_parallel_size
    check_ranks(options, spec, kernels)
    window = sizing.wanted_window(options, spec.trained_tokens)
    cores = options.threads or host.allowed_cores()
    tower = load_tower(options, path, on_gpu, cores) if path else None
    if tower:
        spec = replace(spec, pictures=tower.describe(spec))
        checkpoint = replace(checkpoint, spec=spec)
    slots, limits = sizing.choose_slots(options, on_gpu, spec.pictures.most_rows if spec.pictures else 0)
    vocabulary = Vocabulary(tokenizer)
    decoder_options = DecoderOptions(
        options.weights or default_weights(checkpoint, kernels),
        max_step_tokens=limits.tokens,
        max_step_outputs=limits.outputs,
        threads=cores,
        deterministic=options.deterministic,
        cuda_graphs=options.cuda_graphs,
        gpu_fraction=options.gpu_fraction,
        small_cache=options.kv_cache_dtype != "auto",
        keeps_states=wants_head(options, checkpoint),
        host_bytes=host.available_bytes() if kernels == "cpu" else None,
    )
    if checkpoint.notice and decoder_options.weights == "published":
        logger.warning("%s", checkpoint.notice)
    adapter_bytes = options.adapter_memory_mb * 2**20

    with contextlib.ExitStack() as on_failure:
        try:
            if draft_model := open_draft_model(options, tokenizer, kernels, decoder_options, progress):
                on_failure.callback(draft_model.decoder.close)
            decoder = open_decoder(options, checkpoint, kernels, decoder_options, progress)
            on_failure.callback(decoder.close)
            free = _free_bytes(decoder, kernels)
            if decoder_options.keeps_states and (
                draft_model := open_draft_head(options, checkpoint, kernels, decoder_options, free, progress)
            ):
                on_failure.callback(draft_model.decoder.close)
                free = _free_bytes(decoder, kernels)
            free -= ranks * GPU_TOWER_BYTES if tower and on_gpu else 0
            free = max(free - (ranks * adapter_bytes if options.adapters else 0), 0)
            widest = max(kind.window for kind in spec.kinds)
            shape = CacheShape(decoder.block_bytes, decoder.sliding_block_bytes, widest, decoder.state_bytes)
            pools = choose_pools(options, shape, window, slots, limits.tokens, free, on_gpu)
            decoder.allocate(pools.blocks, pools.sliding_blocks or None, pools.states)
        except BackendError as error:
            raise StartError(str(error)) from error
        except MemoryError as error:
            raise StartError(f"Too little memory to load {options.model}") from error
        if kernels == "cpu":
            host.keep_torch_off_the_cores(needed=bool(options.adapters))
        guard = SamplerGuard(options.dump_dir, options.reference_sampler)
        if kernels != "reference":
            guard.check_at_start(sample_function(kernels, spec.vocab_size), spec.vocab_size)
        tiers = open_tiers(options, checkpoint, kernels, decoder_options)
        on_failure.pop_all()

    def read(source: str) -> Adapter:
        return read_adapter(source, spec, base=options.model)

    threads = "" if kernels == "gpu" else f" on {decoder_options.threads} threads"
    threads += f" in {ranks} ranks" * (ranks > 1)
    config = EngineConfig(
        window=pools.window,
        trained_tokens=spec.trained_tokens,
        num_slots=pools.slots,
        num_blocks=pools.blocks,
        sliding_blocks=pools.sliding_blocks,
        sliding_window=shape.sliding_window,
        num_states=pools.states,
        limits=limits,
        doubling_context=sizing.doubling_context(spec),
        speculation=options.speculation,
        ranks=ranks,
        pictures=spec.pictures,
        description=(
            f"{kernels} kernels{threads}, {decoder_options.weights} weights "
            f"({decoder.weight_bytes / 2**20:,.0f} MB), {pools.slots} slots, "
            f"a window of {pools.window:,} tokens, {pools.describe(shape)}"
            + ", in 8 bits" * decoder_options.small_cache
            + f", and drafts by {options.draft_model or 'its multi-token head'}" * bool(draft_model)
        ),
    )
    adapters = AdapterStore(decoder, options.adapters, read, adapter_bytes)
    return EngineCore(
        config, decoder, guard, vocabulary, adapters, tiers=tiers, tower=tower, draft_model=draft_model
    )


def _free_bytes(decoder: Decoder, kernels: str) -> int:
    return decoder.free_bytes() if kernels == "gpu" else min(decoder.free_bytes(), host.available_bytes())
