"""What the CPU backend promises beyond equalling transformers, which tests/models checks."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from model_runtime.context import ContextPolicy
from model_runtime.models.loading import open_checkpoint
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.batch import Chunk
from slotwise_kernels.cpu.decoder import CpuDecoder
from slotwise_kernels.cpu.packing import hadamard, head_format, quantize_int4, quantize_int8
from slotwise_kernels.reference.decoder import ReferenceDecoder
from tests.activation_rounding import run_with_rounding_of
from tests.decoders import Feed, logprob_error, open_decoder, random_tokens, run_sequence, run_together
from tests.tiny_models import write_tiny_model

POLICY = ContextPolicy(n_ctx=560, n_keep=21, n_discard=40, group=2, neighbours=70)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    sizes = {"llama": {"hidden_size": 128, "intermediate_size": 320}, "mixtral": {}, "phi": {}}
    return {
        name: write_tiny_model(tmp_path_factory.mktemp(name), name, **size) for name, size in sizes.items()
    }


@pytest.mark.parametrize("weights", ["int4", "int8", "bf16", "fp32"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_logits_are_the_same_bits_whatever_the_chunks_neighbours_and_threads(models, family, weights):
    tokens = random_tokens(640)
    options = {"num_blocks": 128, "max_step_outputs": 512}
    with contextlib.closing(open_decoder(models[family], "cpu", weights, **options)) as decoder:
        alone = run_sequence(decoder, tokens, POLICY, [200], num_blocks=128)
    with contextlib.closing(open_decoder(models[family], "cpu", weights, threads=3, **options)) as decoder:
        feeds = [Feed(random_tokens(150, seed=1)), Feed(tokens, POLICY)]
        _, beside = run_together(decoder, feeds, [1, 7, 2, 1, 33, 3, 1, 1, 16], num_blocks=128, seed=5)
    np.testing.assert_array_equal(beside, alone)


@pytest.mark.parametrize("family", ["llama", "mixtral", "phi"])
def test_tokens_that_skip_the_last_layer_still_fill_the_cache(models, family):
    tokens, others = random_tokens(48), random_tokens(20, seed=1)
    with contextlib.closing(open_decoder(models[family], "cpu", "int8", threads=2)) as decoder:
        expected, expected_other = run_sequence(decoder, tokens)[-1], run_sequence(decoder, others)[-2:]
        decoder.launch([Chunk(tokens[:20], 0, [0, 1])], [])
        step = decoder.launch([Chunk(others, 0, [3, 4], 2), Chunk(tokens[20:47], 20, [0, 1, 2])], [])
        np.testing.assert_array_equal([step.logits(0), step.logits(1)], expected_other)
        step = decoder.launch([Chunk(tokens[47:], 47, [0, 1, 2], 1)], [])
        np.testing.assert_array_equal(step.logits(0), expected)


class Rounded(dict):
    """A checkpoint with the values that a format stores, for the float32 reference to run."""

    def __init__(self, weights, form):
        self.weights, self.form = weights, form

    def __contains__(self, name):
        return name in self.weights

    def __getitem__(self, name):
        tensor = self.weights["embed" if name == "head" and name not in self.weights else name].float()
        form = "bf16" if name == "embed" else head_format(self.form) if name == "head" else self.form
        if tensor.ndim == 1 or name.endswith("router"):
            return tensor
        if form == "bf16":
            return tensor.bfloat16().float()
        quantize, group = (quantize_int8, 64) if form == "int8" else (quantize_int4, 32)
        padded = tensor.new_zeros(len(tensor), -(-tensor.shape[1] // 64) * 64)
        padded[:, : tensor.shape[1]] = tensor
        levels, scales = quantize(hadamard(padded).unflatten(1, (-1, group)))
        return hadamard((levels * scales.float()[..., None]).flatten(1), undo=True)[:, : tensor.shape[1]]


@pytest.mark.parametrize("weights", ["int4", "int8", "bf16"])
@pytest.mark.parametrize("family", ["llama", "phi"])
def test_a_packed_format_computes_what_the_reference_does_with_its_values(
    monkeypatch, models, family, weights
):
    tokens, checkpoint = random_tokens(60), open_checkpoint(models[family])
    reference = ReferenceDecoder(
        replace(checkpoint.spec, tied_head=False),
        Rounded(checkpoint.weights, weights),
        DecoderOptions("fp32"),
    )
    reference.allocate(64)
    with contextlib.closing(open_decoder(models[family], "cpu", weights)) as decoder:
        expected = run_with_rounding_of(decoder, reference, tokens, monkeypatch)
        # What remains is the rounding of the cache to 16 bits.
        assert logprob_error(run_sequence(decoder, tokens), expected) < 0.03


@pytest.mark.parametrize("weights", ["int8", "fp32"])
def test_a_nan_reaches_its_own_logits_and_no_later_owner_of_its_block(models, weights):
    checkpoint = open_checkpoint(models["llama"])

    class Poisoned(Rounded):
        fingerprint = "poisoned"

        def __getitem__(self, name):
            tensor = super().__getitem__(name)
            if name == "embed":
                tensor[7, 3] = float("nan")
            return tensor

    untied, poisoned = replace(checkpoint.spec, tied_head=False), Poisoned(checkpoint.weights, "bf16")
    with contextlib.closing(CpuDecoder(untied, poisoned, DecoderOptions(weights))) as decoder:
        decoder.allocate(2)
        clean = decoder.launch([Chunk([1, 2], 0, [0], 1)], []).logits(0)
        step = decoder.launch([Chunk([5] * 4 + [7] + [5] * 4, 0, [0], 1), Chunk([1, 2], 0, [1], 1)], [])
        assert np.isnan(step.logits(0)).all()
        assert np.isfinite(clean).all()
        np.testing.assert_array_equal(step.logits(1), clean)
        np.testing.assert_array_equal(decoder.launch([Chunk([1, 2], 0, [0], 1)], []).logits(0), clean)


@pytest.mark.parametrize(
    ("chunk", "reason"),
    [
        (Chunk([384], 0, [0]), "vocabulary"),
        (Chunk([-1], 0, [0]), "vocabulary"),
        (Chunk([1], 0, [64]), "pool"),
        (Chunk([1] * 33, 0, [0, 1, 2]), "does not fit"),
    ],
)
def test_an_index_out_of_range_never_reaches_compiled_code(models, chunk, reason):
    decoder = open_decoder(models["llama"], "cpu", max_step_tokens=32)
    with contextlib.closing(decoder), pytest.raises(ValueError, match=reason):
        decoder.launch([chunk], [])
