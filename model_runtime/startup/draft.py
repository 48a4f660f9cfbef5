"""Opens the model that `--draft-model` names."""

from dataclasses import replace

from model_runtime.engine.speculation.draft_model import MOST_STREAMS, STEP_TOKENS, DraftModel
from model_runtime.errors import StartError
from model_runtime.models.checkpoint import resolve
from model_runtime.models.loading import open_checkpoint
from model_runtime.models.tokenizer import ModelTokenizer, load_tokenizer
from model_runtime.options import RuntimeOptions
from model_runtime.startup.backends import default_weights, open_decoder
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.layers.spec import DeltaNet
from slotwise_kernels.progress import Progress


def open_draft_model(
    options: RuntimeOptions, tokenizer: ModelTokenizer, kernels: str, main: DecoderOptions, progress: Progress
) -> DraftModel | None:
    """`tokenizer` and `main` are the served model's. Raises StartError, BackendError or MemoryError."""
    if not (options.draft_model and options.speculation):
        return None
    path = resolve(options.draft_model, None, progress)
    checkpoint = open_checkpoint(path)
    spec, refusal = checkpoint.spec, f"--draft-model {options.draft_model} cannot draft for {options.model}"
    if any(isinstance(layer.mixer, DeltaNet) for layer in spec.layers):
        raise StartError(f"{refusal}: its recurrent layers cannot take a wrong guess back")
    ours, theirs = tokenizer.pretrained.get_vocab(), load_tokenizer(path).pretrained.get_vocab()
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
