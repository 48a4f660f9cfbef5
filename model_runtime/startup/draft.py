"""Opens the model that `--draft-model` names, or else the checkpoint's own multi-token head."""

import contextlib
import logging
from dataclasses import replace

from model_runtime.engine.speculation.draft_head import HEAD_STEP_TOKENS, DraftHead
from model_runtime.engine.speculation.draft_model import MOST_STREAMS, STEP_TOKENS, DraftModel
from model_runtime.errors import StartError
from model_runtime.models.checkpoint import resolve
from model_runtime.models.files import as_start_error
from model_runtime.models.loading import Checkpoint, open_checkpoint
from model_runtime.models.tokenizer import ModelTokenizer, load_bare_tokenizer
from model_runtime.options import NO_DRAFT_MODEL, RuntimeOptions
from model_runtime.startup.backends import default_weights, open_decoder
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.layers.spec import DeltaNet
from slotwise_kernels.progress import Progress

logger = logging.getLogger(__name__)

_HEAD_SHARE = 0.25  # at most, of the memory that the model leaves for the KV pool


def open_draft_model(
    options: RuntimeOptions, tokenizer: ModelTokenizer, kernels: str, main: DecoderOptions, progress: Progress
) -> DraftModel | None:
    """`tokenizer` and `main` are the served model's. Raises StartError, BackendError or MemoryError."""
    if not (options.draft_model and options.speculation) or options.draft_model == NO_DRAFT_MODEL:
        return None
    path = resolve(options.draft_model, None, progress)
    checkpoint = open_checkpoint(path)
    spec, refusal = checkpoint.spec, f"--draft-model {options.draft_model} cannot draft for {options.model}"
    if any(isinstance(layer.mixer, DeltaNet) for layer in spec.layers):
        raise StartError(f"{refusal}: its recurrent layers cannot take a wrong guess back")
    ours, theirs = (
        each.pretrained.backend_tokenizer.get_vocab() for each in (tokenizer, load_bare_tokenizer(path))
    )
    if sum(theirs.get(text) == token for text, token in ours.items()) < 0.99 * len(ours):
        raise StartError(f"{refusal}: their vocabularies differ")
    chosen = replace(
        main,
        weights=default_weights(checkpoint, kernels),
        max_step_tokens=STEP_TOKENS,
        max_step_outputs=MOST_STREAMS,
        small_cache=False,
    )
    decoder = open_decoder(replace(options, tensor_parallel_size=1), checkpoint, kernels, chosen, progress)
    try:
        return DraftModel(decoder, min(spec.vocab_size, tokenizer.vocab_size), spec.trained_tokens)
    except BaseException:
        decoder.close()
        raise


def wants_head(options: RuntimeOptions, checkpoint: Checkpoint) -> bool:
    alone = options.tensor_parallel_size == 1
    return bool(checkpoint.open_head and options.speculation and not options.draft_model and alone)


def open_draft_head(
    options: RuntimeOptions,
    checkpoint: Checkpoint,
    kernels: str,
    main: DecoderOptions,
    free_bytes: int,
    progress: Progress,
) -> DraftHead | None:
    """A head that cannot be loaded costs only its speed."""
    assert checkpoint.open_head is not None
    chosen = replace(main, max_step_tokens=HEAD_STEP_TOKENS, max_step_outputs=MOST_STREAMS, small_cache=False)
    try:
        with as_start_error("it does not load"), contextlib.ExitStack() as on_failure:
            head = checkpoint.open_head()
            if head.weights.stored_bytes > _HEAD_SHARE * free_bytes:
                raise StartError("it would take too much of the KV pool's memory")
            decoder = open_decoder(options, head, kernels, chosen, progress)
            on_failure.callback(decoder.close)
            drafter = DraftHead(decoder, head.spec.vocab_size, head.spec.trained_tokens)
            on_failure.pop_all()
            return drafter
    except StartError as error:
        logger.warning("%s is served without its multi-token head: %s", options.model, error)
        return None
