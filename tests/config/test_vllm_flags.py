"""A command line that was written for `vllm serve`."""

import pytest

from serve_app.cli.parser import parse_arguments
from serve_app.config.sources import ConfigError, load_config


def load(command):
    return load_config(parse_arguments(["serve", *command.split()]).flags.values(), environ={})


def test_usual_flags_work_or_give_a_notice():
    loaded = load(
        "org/model --max-model-len 32K --served-model-name a b --max_num_seqs 1 --dtype float32 "
        "--enable-lora --lora-modules x=org/x y=org/y --enforce-eager --no-enable-prefix-caching "
        "--pipeline-parallel-size 1 --tool-call-parser hermes --max-num-batched-tokens 2k"
    )
    (model,) = loaded.config.models
    assert (model.model, model.ctx_size, model.aliases, model.slots) == ("org/model", 32768, ("a", "b"), 1)
    assert (model.weights, model.cuda_graphs, model.step_tokens) == ("fp32", False, 2000)
    assert (list(model.adapters), model.defaults) == (["x", "y"], {"cache_prompt": False})
    assert [notice.split()[0] for notice in loaded.notices] == [
        "--enable-lora", "--pipeline-parallel-size", "--tool-call-parser",
    ]  # fmt: skip


def test_every_wrong_flag_is_named_at_once():
    with pytest.raises(ConfigError) as refusal:
        load("--frobnicate 3 --data-parallel-size 2 --ctx-sise=5 -Z --top-p 7")
    for part in ("--frobnicate: no such flag", "use --replicas", "did you mean --ctx-size?", "-Z", "--top-p"):
        assert part in str(refusal.value)


def test_a_flag_and_its_vllm_name_cannot_both_be_given():
    with pytest.raises(ConfigError, match="the same option as --ctx-size"):
        load("--ctx-size 5 --max-model-len 6")
