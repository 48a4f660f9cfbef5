"""A checkpoint's own multi-token head computes what transformers' does, and changes no token."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.draft_heads import head_logits, record_guesses, write_model_with_head
from tests.engine.test_draft_model import always_drafting, answers_of, rig_of  # noqa: F401 (a fixture)
from tests.engine.test_real_kernels import prompt_of

pytestmark = pytest.mark.usefixtures("always_drafting")


@pytest.fixture(autouse=True)
def _no_guesses_from_the_context(monkeypatch):
    monkeypatch.setattr("model_runtime.engine.speculation.speculator.SURE_CHANCE", 2)


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        *((family, "cpu") for family in ("qwen3_5_text", "qwen3_next", "deepseek_v3", "glm4_moe")),
        ("qwen3_5_moe_text", "reference"),
    ],
)
def test_first_and_second_guesses_equal_transformers(tmp_path, family, kernels, monkeypatch):
    monkeypatch.setattr("model_runtime.engine.speculation.tally.LOWEST_CHANCE", 0.05)
    model, head = write_model_with_head(tmp_path, family)
    with rig_of(tmp_path, kernels, weights="fp32") as rig:
        guesses = record_guesses(rig.core.speculator.model)
        rig.generate(prompt_of(20), max_tokens=10, temperature=1)
    assert {0, 1} <= {len(read) for _, read, _ in guesses}
    for tokens, read, logits in guesses:
        if len(read) < 2:
            np.testing.assert_allclose(logits, head_logits(model, head, tokens, 20, *read), atol=2e-3)


def test_a_head_changes_no_token(tmp_path):
    write_model_with_head(tmp_path, "qwen3_5_text")
    with rig_of(tmp_path, draft_model="none") as rig:
        assert rig.core.speculator.model is None
        expected = answers_of(rig)
    with rig_of(tmp_path) as rig:
        assert "drafts by its multi-token head" in rig.core.config.description
        assert answers_of(rig) == expected


def test_a_head_that_is_right_has_all_its_guesses_accepted(tmp_path):
    """Without its layers the model predicts from the last token alone, and so does this head."""

    def from_the_last_token(tensors):
        for name, tensor in tensors.items():
            if name.endswith(
                ("o_proj.weight", "out_proj.weight", "down_proj.weight", "norm_embedding.weight")
            ):
                tensor.zero_()
        tensors["mtp.fc.weight"] = torch.eye(64, 128)
        tensors["mtp.norm.weight"] = tensors["model.norm.weight"].clone()

    write_model_with_head(tmp_path, "qwen3_5_text")
    edit_tensors(tmp_path, from_the_last_token)
    with rig_of(tmp_path, weights="fp32") as rig:
        for seed in range(3):
            rig.submit(prompt_of(9, seed), max_tokens=200, temperature=1, seed=seed, ignore_eos=True)
        rig.drain()
        assert rig.core.speculator.drafted == rig.core.speculator.accepted > 300


def test_a_damaged_head_costs_only_its_speed(tmp_path, caplog):
    write_model_with_head(tmp_path, "qwen3_5_text")
    edit_tensors(tmp_path, lambda tensors: tensors.pop("mtp.norm.weight"))
    with rig_of(tmp_path) as rig:
        assert len(rig.generate(prompt_of(9), max_tokens=5, ignore_eos=True).tokens) == 5
    assert "without its multi-token head: the checkpoint lacks the tensor mtp.norm.weight" in caplog.text
