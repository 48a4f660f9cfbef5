"""Stage names, presets, and which settings count."""

import pytest

from model_runtime.errors import InvalidRequest
from model_runtime.sampling.chain import MAX_STAGES, build_chain, ineffective_settings, parse_samplers
from model_runtime.sampling.presets import preset_values
from model_runtime.settings import NEUTRAL_ORDER, Settings
from slotwise_kernels.sampling import Kind
from tests.sampling.support import EVERY_STAGE_ON


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("min_p;temperature", "min_p temperature"),
        ("top_k", "top_k"),
        ("top_k;tfs_z;typical_p;top_p;min_p;temperature", "top_k tfs_z typ_p top_p min_p temperature"),
        ("dry", "dry"),
        ("temp", "temperature"),  # also four letters
        ("tfs", "tfs_z"),  # also three
        ("mtd", "min_p temperature dry"),
        (
            "EdsNtkfypmx",
            "penalties dry top_n_sigma top_n_sigma temperature top_k tfs_z typ_p top_p min_p xtc",
        ),
        (" Top-K ; nucleus;", "top_k top_p"),
        (["typical", "TYP-P"], "typ_p typ_p"),
        ("", ""),
        ([], ""),
    ],
)
def test_names_aliases_and_letters(given, expected):
    assert parse_samplers(given) == tuple(expected.split())


@pytest.mark.parametrize(
    "given", ["top_q", "top_k;kp", ["kp"], [""], [1], {"top_k": 1}, "t" * (MAX_STAGES + 1)]
)
def test_a_bad_chain_is_refused_by_its_field(given):
    with pytest.raises(InvalidRequest) as refusal:
        parse_samplers(given)
    assert refusal.value.param == "samplers"


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(InvalidRequest, match=".*".join(["top_q", *NEUTRAL_ORDER])):
        parse_samplers("top_q")


def test_only_stages_that_are_on_reach_the_backend():
    assert build_chain(Settings()).stages == ()
    kinds = [stage.kind.name.lower() for stage in build_chain(Settings(**EVERY_STAGE_ON)).stages]
    assert kinds == list(NEUTRAL_ORDER)
    mirostat = build_chain(Settings(**EVERY_STAGE_ON, mirostat=2))
    assert [stage.kind for stage in mirostat.stages] == [Kind.TEMPERATURE, Kind.MIROSTAT_2]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (EVERY_STAGE_ON, []),
        ({"samplers": ("top_k",), "top_k": 5, "top_p": 0.5, "temperature": 2}, ["temperature", "top_p"]),
        ({"samplers": (), "temperature": 0, "top_k": -1, "dry_base": 3}, []),
        (
            {"samplers": (), "presence_penalty": 1, "dry_multiplier": 1},
            ["presence_penalty", "dry_multiplier"],
        ),
        ({"mirostat": 1, "temperature": 2, "min_p": 0.1}, ["min_p"]),
        ({"temperature": 0, "dynatemp_range": 1}, ["dynatemp_range"]),
    ],
)
def test_settings_of_stages_that_do_not_run_are_named(settings, expected):
    assert ineffective_settings(Settings(**settings)) == expected


def test_presets():
    config = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05, "top_p": 7, "min_p": None}
    assert preset_values("neutral", config) == {}
    assert preset_values("model", config) == {"temperature": 0.6, "top_k": 20, "repeat_penalty": 1.05}
    assert preset_values("model", config | {"do_sample": False})["temperature"] == 0
    stages = build_chain(Settings(**preset_values("llama.cpp", config))).stages
    expected = [(Kind.TOP_K, 40), (Kind.TOP_P, 0.95), (Kind.MIN_P, 0.05), (Kind.TEMPERATURE, 0.8)]
    assert [stage[:2] for stage in stages] == expected
