"""Each family on the GPU kernels against the reference, which tests/models holds to transformers."""

import numpy as np
import pytest
import torch

from model_runtime.context import ContextPolicy
from model_runtime.models.loading import open_checkpoint
from slotwise_kernels.batch import Chunk
from slotwise_kernels.layers.spec import ADAPTABLE, Adapter
from tests.decoders import Feed, logprob_error, open_decoder, random_tokens, run_sequence, run_together
from tests.tiny_models import FAMILIES, GEMMA4_MIXTURE, write_tiny_model

SHIFT_AND_EXTEND = ContextPolicy(n_ctx=20, n_keep=3, n_discard=4, group=2, neighbours=6)
MODELS = {family: (family, {}) for family in FAMILIES} | {"gemma4 mixture": ("gemma4_text", GEMMA4_MIXTURE)}
# Between them and those of test_decoder.py, these have every kernel and option. The interpreter is slow.
QUICK = ("qwen3_next", "gemma4_text", "gemma2", "gpt_oss", "deepseek_v3", "ministral3")


def write_model(folder, name):
    family, config = MODELS[name]
    window = {"sliding_window": 9} if "sliding_window" in FAMILIES[family] else {}
    return write_tiny_model(folder, family, **config | window)


def adapter_for_each_sort_of_matrix(spec):
    shapes = {name: shape for name, shape in spec.shapes().items() if name.count(".") == 2}
    sorts = {name.rpartition(".")[2]: name for name in shapes}
    matrices = {}
    for name in (sorts[sort] for sort in ADAPTABLE if sort in sorts):
        *heads, outputs, inputs = shapes[name]
        matrices[name] = torch.randn(*heads, 3, inputs) / inputs**0.5, torch.randn(*heads, outputs, 3) / 4
    return Adapter(matrices)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in MODELS]
)
def test_a_family_equals_the_reference_under_shift_and_self_extend_beside_an_adapter(tmp_path, name):
    path, tokens = write_model(tmp_path, name), random_tokens(22)
    adapter, results = adapter_for_each_sort_of_matrix(open_checkpoint(path).spec), []
    for backend in ("gpu", "reference"):
        decoder = open_decoder(path, backend, max_step_tokens=64)
        decoder.add_adapter("tuned", adapter)
        feeds = [Feed(tokens, SHIFT_AND_EXTEND), Feed(tokens[:3], adapter="tuned")]
        results.append(run_together(decoder, feeds, (20, 3, 2)))
    (plain, adapted), _ = results
    assert logprob_error(adapted, plain[:3]) > 0.1
    assert logprob_error(*map(np.concatenate, results)) < 2e-4


def test_a_chunk_stores_each_state_that_it_names_even_over_its_source(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    path, tokens = write_tiny_model(tmp_path, "qwen3_5_text", **layers, **heads), random_tokens(14)
    expected, decoder = (
        run_sequence(open_decoder(path), tokens),
        open_decoder(path, "gpu", max_step_tokens=16),
    )
    targets = [(0, 3), (1, 2), (9, 4), (10, 5)]  # in two tiles of the convolution
    decoder.launch([Chunk(tokens[:2], 0, [0], state_targets=[(1, 2)])], [])
    decoder.launch([Chunk(tokens[2:13], 2, [0], state_source=2, state_targets=targets)], [])
    step = decoder.launch(
        [Chunk([tokens[3 + at]], 3 + at, [0], 1, state_source=entry) for at, entry in targets], []
    )
    for row, (at, _) in enumerate(targets):
        assert logprob_error(step.logits(row), expected[3 + at]) < 1e-4
