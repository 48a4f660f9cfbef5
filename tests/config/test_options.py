"""Flags, variables and the config file."""

import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from model_runtime.options import RuntimeOptions
from model_runtime.settings import Grammar, Settings
from serve_app.cli.parser import parse_arguments
from serve_app.config.options import KEYS, OPTIONS, as_key
from serve_app.config.price import Price
from serve_app.config.server import AdapterConfig, ModelConfig, Replicas, ServerConfig
from serve_app.config.sources import ConfigError, listening_on, load_config, load_mapping
from serve_app.config.yaml_files import FileError
from tests.resources import ROOT

# For options whose type does not suggest a value: as text, as YAML's data, and as it should arrive.
EXAMPLES = {
    "host": ("::1", "::1", "::1"),
    "log_format": ("json", "json", "json"),
    "max_image_tokens": ("99", 99, 99),
    "weights": ("int4", "int4", "int4"),
    "kv_cache_dtype": ("fp8", "fp8", "fp8"),
    "kernels": ("cpu", "cpu", "cpu"),
    "preset": ("llama.cpp", "llama.cpp", "llama.cpp"),
    "truncation": ("auto", "auto", "auto"),
    "replicas": ("0:3", "0:3", Replicas(min=0, max=3)),
    "ingress_replicas": ("2", 2, Replicas(min=2, max=2)),
    "adapters": ("a=o/r", {"a": "o/r"}, {"a": AdapterConfig(source="o/r")}),
    "samplers": ("top_k;temperature", ["top_k", "temperature"], ("top_k", "temperature")),
    "logit_bias": ("15-1.5", {15: -1.5}, ((15, -1.5),)),
    "grammar": ('root ::= "a"', 'root ::= "a"', Grammar("gbnf", 'root ::= "a"')),
    "database": ("postgres://u@h/d", "postgres://u@h/d", "postgresql://u@h/d"),
    "price": (
        "prompt=0.1, output=2",
        {"prompt": 0.1, "output": 2},
        Price(prompt="0.1", cached="0.1", output=2),
    ),
    "body_memory_mb": ("64", 64, 64),
    "ingress_share": ("0.5", 0.5, 0.5),
    "mirostat": ("2", 2, 2),
    "stop_token_ids": ("7,8", [7, 8], (7, 8)),
    "dry_base": ("2.5", 2.5, 2.5),
}
REAL_OPTIONS = [option for option in OPTIONS if option.scope != "ignored"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(line="", file=None, **environ):
    words = shlex.split(line)
    if file is not None:
        Path("c.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
        words += ["--config", "c.yaml"]
    arguments = parse_arguments(["serve", *words])
    return load_config(arguments.flags.values(), arguments.config, environ)


def model(*arguments, **options):
    (only,) = load(*arguments, **options).config.models
    return only


def example(option):
    if option.name in EXAMPLES:
        return EXAMPLES[option.name]
    if option.shape == "switch":
        return str(not option.default).lower(), not option.default, not option.default
    if option.shape == "list":
        return "word", ["word"], ("word",)
    if option.is_path:
        return "name", "name", Path.cwd() / "name"
    if "str" in str(option.kind):
        return "word", "word", "word"
    return ("0.25", 0.25, 0.25) if option.kind is float else ("13", 13, 13)


def value_in(config, option):
    if option.scope == "setting":
        return config.models[0].defaults[option.name]
    return getattr(config if option.scope == "server" else config.models[0], option.name)


@pytest.mark.parametrize("option", REAL_OPTIONS, ids=lambda option: option.name)
def test_every_spelling_of_every_option_works_as_flag_key_and_variable(option):
    text, data, expected = example(option)
    assert expected != option.default
    if option.shape == "switch":
        lines = option.flags if expected else [option.negative_flag]
    else:
        lines = [f"{flag} {shlex.quote(text)}" for flag in option.flags]
    loaded = [load(line) for line in lines]
    for key in (option.name, *option.aliases, *(flag[2:] for flag in option.flags if flag.startswith("--"))):
        loaded.append(load(file=yaml.safe_dump({key: data})))
        loaded.append(load(**{f"SLOTWISE_{as_key(key).upper()}": text}))
    assert [value_in(each.config, option) for each in loaded] == [expected] * len(loaded)


def test_every_setting_and_runtime_option_can_be_configured():
    assert {field.name for field in fields(Settings)} <= set(KEYS)
    assert all(KEYS[option.name][0] is option for option in OPTIONS)
    for field in fields(RuntimeOptions):
        option = KEYS[field.name][0]
        configured = model(file=yaml.safe_dump({field.name: example(option)[1]})).runtime_options()
        assert getattr(configured, field.name) != getattr(ModelConfig().runtime_options(), field.name), (
            field.name
        )


def test_the_manual_and_the_help_list_every_flag(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["serve", "--help"])
    manual, shown = (
        "".join((ROOT / "docs" / page).read_text() for page in ("configuration.md", "vllm.md")),
        capsys.readouterr().out,
    )
    documented, helped = (set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text)) for text in (manual, shown))
    for option in OPTIONS:
        if option.scope != "setting":
            assert {option.flags[0], option.negative_flag} & documented, option.flags[0]
        assert (option.flags[0] in helped) == (option.scope != "ignored"), option.flags[0]
    assert "](" not in shown and "`" not in shown


def test_a_switch_shows_a_default_only_if_it_has_a_fixed_one():
    shown = [KEYS[name][0].default_text for name in ("speculation", "deterministic", "loop_guard")]
    assert shown == ["on", "off", ""]


def test_llama_servers_command_lines_work_as_typed():
    loaded = load("-t 16 -m o/model.gguf -c 6120 --timeout 30 -ngl 65")
    first = loaded.config.models[0]
    assert (first.threads, first.name, first.ctx_size, first.request_timeout) == (16, "model.gguf", 6120, 600)
    assert [notice.split()[0] for notice in loaded.notices] == ["--timeout", "-ngl"]

    verbose = load("-c 0 --verbose").config
    assert verbose.verbose and verbose.models[0].runtime_options().ctx_size is None
    extended = model("-c 8192 --grp-attn-n 4 --grp-attn-w 2048").runtime_options()
    assert (extended.ctx_size, extended.grp_attn_n, extended.grp_attn_w) == (8192, 4, 2048)
    automatic = model("-t -1 -n -1 --keep -1 -s -1 -fa on -fa --jinja --no-context-shift")
    assert (automatic.threads, automatic.default_max_tokens) == (None, 32768)
    assert automatic.defaults == {"n_keep": -1, "seed": None, "context_shift": False}


@pytest.mark.parametrize(("given", "meant"), [("q8_0", "int8"), ("IQ4_NL", "int8"), ("f16", "auto")])
def test_a_quantized_cache_type_gives_the_8_bit_cache(given, meant):
    assert model(f"-ctk {given} -ctv {given}").runtime_options().kv_cache_dtype == meant


def test_a_window_with_slots_is_explained():
    (notice,) = load("-c 8192 -np 4").notices
    assert "Each of the 4 slots may use all 8192 tokens" in notice
    assert load("-c 8192").notices == load("-np 4").notices == ()


def test_flags_beat_variables_which_beat_a_models_entry_which_beats_the_top_level():
    file = (
        "top_k: 1\nmin-p: 0.1\ntemp: 0.1\nseed: 1\nmodels:\n- {model: a, min_p: 0.2, temp: 0.2, seed: 2}\n- b"
    )
    first, second = load("--seed 4", file, SLOTWISE_TEMP="0.3", SLOTWISE_SEED="3").config.models
    assert first.defaults == {"top_k": 1, "min_p": 0.2, "temperature": 0.3, "seed": 4}
    assert second.defaults == {"top_k": 1, "min_p": 0.1, "temperature": 0.3, "seed": 4}


def test_lists_repeat_and_split_only_where_an_item_cannot_hold_a_comma():
    listed = model("--alias a,b -a c --stop 'x, y' --stop '[1]'")
    assert (listed.names, listed.defaults["stop"]) == (("a", "b", "c"), ("x, y", "[1]"))
    assert model(SLOTWISE_STOP='["x", "y"]').defaults["stop"] == ("x", "y")


def test_negated_keys_and_empty_variables():
    assert model(file="no-context-shift: true", SLOTWISE_SLOTS="").defaults == {"context_shift": False}
    assert model(SLOTWISE_NO_CUDA_GRAPHS="1").cuda_graphs is False


def test_paths_in_a_file_are_relative_to_that_file(tmp_path):
    (tmp_path / "etc" / "weights").mkdir(parents=True)
    file = tmp_path / "etc" / "c.yaml"
    file.write_text("tenants: t.yaml\nmodels: [weights, {model: o/r, adapters: {a: ./lora}}]")
    for config in (load(SLOTWISE_CONFIG=str(file)).config, load_mapping({"config": str(file)}, {}).config):
        assert config.tenants == tmp_path / "etc" / "t.yaml"
        assert [each.model for each in config.models] == [str(tmp_path / "etc" / "weights"), "o/r"]
        assert config.models[1].adapters["a"].source == str(tmp_path / "etc" / "lora")


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_ordinary_variations_of_a_file_load_the_same(encoding, newline):
    plain = 'port: 9000\nmodels:\n- model: o/r\n  alias: ["7", é]\n  replicas: "1:4"\n  min_p: 0.001\n'
    varied = '---\nversion: 1\nPort: "9000" # comment\n\nmodels:\n  - Model: o/r\n'
    varied += "    alias: [7, é]\n    replicas: 1:4\n    min-p: 1e-3"
    assert load(file=varied.replace("\n", newline).encode(encoding)).config == load(file=plain).config


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"line": "--prot 1"}, "--prot: no such flag (did you mean --port?)"),
        ({"line": "--port 99999"}, '--port: it should be less than or equal to 65535, not "99999"'),
        ({"line": "--port"}, "--port: expected one argument"),
        ({"line": "--top-p 2"}, "--top-p: it must be from 0 to 1, not 2.0"),
        ({"line": "--temp nan"}, "--temp: it must be a finite number"),
        ({"line": "--request-timeout inf"}, "--request-timeout: it should be a finite number"),
        (
            {"line": "--weights q4"},
            "--weights: it should be 'int4', 'int8', 'fp8', 'bf16', 'fp32' or 'published', not \"q4\"",
        ),
        ({"line": "--replicas 3:1"}, "--replicas: MIN exceeds MAX"),
        ({"line": "--replicas many"}, '--replicas: expected N or MIN:MAX, not "many"'),
        ({"line": "--samplers top_q"}, "top_q"),
        ({"line": "a b"}, "unexpected argument 'b'"),
        ({"line": "--host 0.0.0.0"}, "give --tenants, --api-key or --no-auth"),
        ({"line": "--no-auth --api-key k"}, "--no-auth contradicts"),
        ({"line": "a", "file": "models: [b]"}, "MODEL: the config lists `models`"),
        ({"SLOTWISE_SLOT": "4"}, "SLOTWISE_SLOT: no such option (did you mean slots?)"),
        ({"SLOTWISE_PORT": "tcp://10.0.0.1:80"}, "SLOTWISE_PORT: it should be a valid integer"),
        (
            {"file": "models:\n- model: a\n  ctx-sise: 1"},
            "c.yaml:3: ctx-sise: no such option (did you mean ctx_size?)",
        ),
        ({"file": "models:\n- model: a\n  port: 1"}, "c.yaml:3: port: this is the server's option"),
        ({"file": "models:\n- a\n- slots: 1"}, "c.yaml:3: this entry of `models` lacks the key `model`"),
        ({"file": "temp: 1\ntemperature: 2"}, "c.yaml:2: temperature: the same option as c.yaml:1: temp"),
        ({"file": "slots: true"}, "c.yaml:1: slots: it takes a value"),
        ({"file": "models: []"}, "c.yaml:1: models: expected a list"),
        ({"file": "models: [a, {model: b, alias: a}]"}, "the name 'a' is given to more than one"),
        ({"file": "adapters: {a: {source: s, tenant: [t]}}"}, "c.yaml:1: adapters: a.tenant: no such key"),
        ({"file": "version: 2"}, "not version 2"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(given, message):
    with pytest.raises((ConfigError, FileError)) as raised:
        load(**given)
    assert message in str(raised.value) and "\n" not in str(raised.value)


def test_keys_appear_in_no_error_or_repr():
    with pytest.raises(ConfigError) as raised:
        load(file="api_key: [[hunter2]]")
    assert "hunter2" not in str(raised.value) + repr(load("--api-key hunter2").config)


def test_a_cluster_that_listens_widely_needs_keys():
    with pytest.raises(ConfigError, match="open to others"):
        listening_on(ServerConfig(), "0.0.0.0", 8000)
    assert not listening_on(ServerConfig(no_auth=True), "0.0.0.0", 8000).on_loopback


def test_a_serve_configs_args_are_read_like_a_file():
    args = {"version": 1, "models": [{"model": "o/r", "replicas": "1:4"}]}
    assert load_mapping(args, {}).config == load(file=yaml.safe_dump(args)).config
    with pytest.raises(ConfigError, match=r"args\.models\.0: slot: no such option"):
        load_mapping({"models": [{"model": "o/r", "slot": 1}]}, {})
