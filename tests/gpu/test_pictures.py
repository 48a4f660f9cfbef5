"""Pictures on the GPU kernels. Three families between them have all that pictures change in a step."""

from contextlib import closing

import pytest

from model_runtime.startup.build import start_engine
from tests.vision.models import MODELS, noise, write_seeing_model
from tests.vision.prompts import answer, error_against_transformers, options_for, request_with

QUICK = ("gemma3", "qwen3_vl", "qwen3_5")


@pytest.mark.parametrize(
    "name", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in MODELS]
)
def test_log_probabilities_equal_transformers(tmp_path, name):
    model, images = (
        write_seeing_model(tmp_path, name, num_attention_heads=2, num_key_value_heads=1),
        [noise(24, 17)],
    )
    request, prompt = request_with(tmp_path, images, "a{}b", max_tokens=2)
    with closing(start_engine(options_for(tmp_path, "gpu", step_tokens=32))) as engine:
        logprobs, _ = answer(engine, request)
    assert error_against_transformers(model, tmp_path, prompt, images, logprobs) < 1e-3
