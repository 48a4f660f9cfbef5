"""Every family keeps the engine's features on the CPU kernels, and equals the dense reference throughout."""

from dataclasses import replace

import numpy as np
import pytest

from tests.decoders import log_softmax
from tests.dense import dense_logits
from tests.engine.test_real_kernels import cold_and_alone, open_rig, preempt_at, prompt_of
from tests.tiny_models import FAMILIES, GEMMA4_MIXTURE, write_tiny_adapter, write_tiny_model

MODELS = {family: (family, {}) for family in FAMILIES} | {"gemma4_mixture": ("gemma4_text", GEMMA4_MIXTURE)}
PROMPT = prompt_of(49)
# Two likely tokens, so that some drafts are accepted and some are not.
FIELDS = {"n_ctx": 70, "n_keep": 19, "n_discard": 23, "max_tokens": 120, "seed": 3, "temperature": 3}
FIELDS |= {"logit_bias": ((70, 30.0), (71, 25.0))}
ATTENTION = r".*\.(\w+_attn|attention)\.(\w*proj\w*|dense)"


def assert_equals_dense(answer, model):
    tokens = PROMPT + answer.tokens
    dense = log_softmax(dense_logits(model, tokens[:-1], answer.request.context))[len(PROMPT) - 1 :]
    reported = [entry.logprob for entry in answer.logprobs]
    assert np.abs(dense[np.arange(len(dense)), answer.tokens] - reported).max() < 1e-3


@pytest.mark.parametrize(("family", "config"), MODELS.values(), ids=MODELS)
def test_shift_prefix_cache_preemption_failover_speculation_and_adapters(
    tmp_path, monkeypatch, family, config
):
    # Whether drafts are tried must not depend on this machine's speed.
    monkeypatch.setattr("model_runtime.engine.speculation.tally.MARGIN", 0)
    path = write_tiny_model(tmp_path / "base", family, tokenizer=True, **config)
    adapted = write_tiny_adapter(tmp_path / "adapter", path, target_modules=ATTENTION).get_base_model()
    for rig in open_rig(path, weights="fp32", adapters={"tuned": str(tmp_path / "adapter")}):
        cold = cold_and_alone(rig, PROMPT, **FIELDS)
        assert cold.finish.shifts == 5
        assert 0 < rig.core.speculator.accepted < rig.core.speculator.drafted
        assert_equals_dense(cold, path)

        rig.evict_cache()
        rig.generate(PROMPT, **FIELDS | {"max_tokens": 1})
        warm, tuned = rig.submit(PROMPT, **FIELDS), rig.submit(PROMPT, adapter="tuned", **FIELDS)
        preempt_at(rig, warm, [5], evict=False)
        preempt_at(rig, warm, [50], evict=True)
        while not (warm.done and tuned.done):  # the adapter is read on another thread
            rig.step()
        rig.drain()
        assert (warm.scored, warm.finish.cached_tokens) == (cold.scored, 48)
        assert tuned.scored != cold.scored and tuned.finish.cached_tokens == 0
        assert_equals_dense(tuned, adapted)

        lost = rig.submit(PROMPT, **FIELDS)
        rig.run_until(lambda lost=lost: len(lost.tokens) >= 60)
        resume = lost.resume()
        rig.cancel(lost)
        rig.evict_cache()
        resumed = rig.submit_request(replace(lost.request, resume=(resume,)))
        rig.drain()
        assert lost.scored + resumed.scored == cold.scored
