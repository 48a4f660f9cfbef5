"""The subcommands, and each way in which `serve` stops before Ray starts."""

import io
import json
import os
import socket
import subprocess
import sys

import pytest

from serve_app.cli import main
from serve_app.cli.parser import parse_arguments
from serve_app.cli.terminal import Terminal
from serve_app.cluster.console import READY
from serve_app.config.sources import load_config
from serve_app.tenants.file import load_tenants
from serve_app.tenants.keys import hash_key
from tests.resources import ROOT
from tests.servers import SLOTWISE, free_port


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([*map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def test_a_new_key_comes_with_a_tenants_file_that_accepts_it(run, tmp_path):
    status, out, _ = run("keys", "new", "acme")
    key = next(word for word in out.split() if word.startswith("sw-"))
    (tmp_path / "t.yaml").write_text(out[out.index("tenants:") :])
    assert status == 0 and load_tenants("t.yaml").tenants["acme"].keys[0].hash == hash_key(key)
    assert key not in run("keys", "new", "acme")[1]
    assert run("check", "t.yaml") == (0, "t.yaml: a valid tenants file, with 1 tenant\n", "")
    assert run("keys", "new", "a: b")[0] == 2


def test_check_finds_a_model_that_the_config_does_not_serve(run, tmp_path):
    (tmp_path / "c.yaml").write_text("tenants: t.yaml\nmodels:\n  - {model: org/model, aliases: [chat]}")
    (tmp_path / "t.yaml").write_text("tenants:\n  acme:\n    models: [chatt]")
    for arguments in (["c.yaml"], ["t.yaml", "--config", "c.yaml"]):
        status, _, error = run("check", *arguments)
        assert status == 2 and "t.yaml:3: tenants.acme.models[0]: " in error and "did you mean chat?" in error
    assert "`models` were not checked" in run("check", "t.yaml")[2]
    (tmp_path / "t.yaml").write_text("tenants:\n  acme:\n    models: [chat]\n    tokens_per_day: 5")
    assert run("check", "c.yaml")[0] == 0
    status, _, error = run("serve", "--config", "c.yaml", "--database", "none", "--port", free_port())
    assert status == 2 and "t.yaml:4: tenants.acme.tokens_per_day: a budget needs a database" in error


def test_check_names_the_line_in_either_kind_of_file(run, tmp_path):
    (tmp_path / "t.yaml").write_text("tenants:\n  acme:\n    wieght: 2\n")
    (tmp_path / "c.yaml").write_text("port: 1\nslots: few\n")
    (tmp_path / "names-t.yaml").write_text("tenants: t.yaml\n")
    for file, place in (
        ("t.yaml", "t.yaml:3"),
        ("c.yaml", "c.yaml:2"),
        ("names-t.yaml", "t.yaml:3"),
        ("no", "no"),
    ):
        status, out, err = run("check", file)
        assert (status, out, err.count("\n")) == (2, "", 1) and f"{place}: " in err


def test_check_accepts_a_config_for_another_machine_and_prints_it_without_keys(run, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "tenants: /elsewhere/t.yaml\napi-key: hunter2\ngrammar: 'root ::= \"a\"'"
    )
    status, out, err = run("check", "c.yaml", "--print")
    assert (status, json.loads(out)["tenants"]) == (0, "/elsewhere/t.yaml")
    assert "was not checked" in err and "hunter2" not in out


@pytest.mark.parametrize(
    ("source", "config", "status", "message"),
    [
        ("./lora", '{"r": 4, "lora_alpha": 8}', 0, "a valid config"),
        ("./typo", "", 2, "typo: its folder does not exist"),
        (".", "", 2, "it has no adapter_config.json"),
        ("./lora", "{", 2, "cannot read"),
        ("./lora", "{}", 2, "gives no number for r"),
        ("./lora", '{"r": 4, "lora_alpha": 8, "use_dora": true}', 2, "use_dora"),
        ("/elsewhere/lora", "", 0, "/elsewhere/lora is not on this machine"),
        ("owner/on-the-hub", "", 0, "a valid config"),
    ],
)
def test_check_looks_at_local_adapters(run, tmp_path, source, config, status, message):
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / "adapter_model.safetensors").touch()
    (tmp_path / "lora" / "adapter_config.json").write_text(config)
    (tmp_path / "c.yaml").write_text(f"adapters: {{a: {source}}}")
    result, out, err = run("check", "c.yaml")
    assert result == status and message in out + err and err.count("\n") <= 1


def test_check_refuses_adapters_on_an_embedding_model(run, tmp_path):
    (tmp_path / "embedder").mkdir()
    (tmp_path / "embedder" / "modules.json").write_text("[]")
    (tmp_path / "c.yaml").write_text("model: ./embedder\nadapters: {a: owner/lora}")
    status, _, err = run("check", "c.yaml")
    assert status == 2 and "embedder is an embedding model, which takes no adapters" in err


def test_serve_and_a_replica_refuse_adapters_on_an_embedding_model(run, monkeypatch):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    monkeypatch.setattr("serve_app.cli.serve.serve_embedded", lambda *_: pytest.fail("Ray would start"))
    status, _, err = run("serve", name, "--adapter", "a=owner/lora", "--port", free_port())
    assert status == 2 and "takes no adapters" in err
    # In a process of its own, since Ray fixes its settings at import.
    program = (
        "import sys; from unittest.mock import Mock; from serve_app.config.server import ModelConfig;"
        "from serve_app.cluster.model_replica import ModelReplica;"
        "replica = Mock(_model=ModelConfig(model=sys.argv[1], adapters={'a': 'owner/lora'}));"
        "ModelReplica._load(replica, Mock(), Mock(), Mock(), Mock())"
    )
    result = subprocess.run([sys.executable, "-c", program, name], capture_output=True, text=True)
    assert f"StartError: {name} is an embedding model" in result.stderr


@pytest.mark.parametrize("words", ["--help", "serve --help", "serve --prot 1", "serve --port x", "check no"])
def test_help_and_mistakes_import_nothing_slow(tmp_path, words):
    command = [sys.executable, "-X", "importtime", "-m", "serve_app.cli", *words.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == (0 if "--help" in words else 2) and "serve_app.cli.parser" in imported
    assert not imported & {"torch", "ray", "transformers", "numba", "huggingface_hub"}


def test_replay_refuses_what_is_no_dump(run, tmp_path):
    (tmp_path / "fault").write_text("text")
    status, _, err = run("replay", "fault")
    assert (status, err.count("\n")) == (2, 1) and "fault" in err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["./absent"], 1, "is not a folder, a .gguf file or a Hub id"),
        (["nobody/nothing"], 1, "nobody/nothing"),
        (["unsupported"], 1, "mamba"),
        (["--port", "BUSY"], 1, "is in use; choose another with --port"),
        (["--tenants", "absent.yaml"], 2, "absent.yaml: No such file"),
        (["--chat-template", "absent.jinja"], 2, "absent.jinja: No such file"),
        (["--adapter", "a=./typo"], 2, "typo: its folder does not exist"),
        (["--ingress-replicas", "2"], 2, "needs --ray-address"),
        (["--ray-address", "127.0.0.1:CLOSED"], 1, "cannot reach a Ray cluster at 127.0.0.1:"),
        (["--nonsense"], 2, "--nonsense: no such flag"),
    ],
)
def test_serve_stops_with_one_line(tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "unsupported").mkdir()
    (tmp_path / "unsupported" / "config.json").write_text('{"model_type": "mamba"}')
    with socket.create_server(("127.0.0.1", 0)) as busy:
        busy_port, closed_port = str(busy.getsockname()[1]), str(free_port())
        arguments = [word.replace("BUSY", busy_port).replace("CLOSED", closed_port) for word in arguments]
        # The default model is absent too, so that no mistake here could start Ray.
        monkeypatch.setenv("SLOTWISE_MODEL", "./absent")
        command = [*SLOTWISE, "serve", "--port", str(free_port()), *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (status, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("slotwise: ") and message in line


@pytest.mark.parametrize(
    ("words", "environ", "served"),
    [
        ([], {}, "HuggingFaceTB/SmolLM2-360M-Instruct"),
        (["MODEL=o/named"], {}, "o/named"),
        (["ARGS=-m o/flag"], {}, "o/flag"),
        (["ARGS=--config c.yaml"], {}, "o/file"),
        ([], {"SLOTWISE_MODEL": "o/variable"}, "o/variable"),
    ],
)
def test_make_serves_the_model_wherever_it_is_named(tmp_path, monkeypatch, words, environ, served):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text("model: o/file")
    dry_run = ["make", "--dry-run", "--old-file=.venv/.runtime", "serve", *words]
    # Without the variables of a `make test` around this one.
    command = subprocess.check_output(dry_run, cwd=ROOT, env={"PATH": os.environ["PATH"]}, text=True)
    arguments = parse_arguments(command.partition("/slotwise ")[2].split())
    (model,) = load_config(arguments.flags.values(), arguments.config, environ).config.models
    assert model.model == served


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_a_few_lines_elsewhere(monkeypatch, is_terminal):
    screen = io.StringIO()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    terminal = Terminal()
    for done in range(50, 60):
        terminal.progress("[m]", "downloading", done, 100)
    terminal.line("[bold]a line")
    terminal.progress("[m]", "packing", 0, 30)
    terminal.progress("[m]", READY, 1, 1)
    if is_terminal:
        assert all(part in screen.getvalue() for part in ("[m]: downloading", "59%", "━", "[bold]a line"))
    else:
        assert screen.getvalue().splitlines() == ["[m]: downloading, 50%", "[bold]a line", "[m]: packing"]
