"""Downloads, by the real client, from a small Hub of our own on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from model_runtime.errors import StartError
from model_runtime.models.adapters.lora import read_adapter
from model_runtime.models.checkpoint import resolve
from model_runtime.models.gguf.tokenizer import gguf_tokenizer
from model_runtime.models.loading import open_checkpoint
from model_runtime.models.tokenizer import load_tokenizer
from serve_app.cli.check_model import check_model
from tests.tiny_models import edit_json, write_tiny_adapter, write_tiny_model

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves the folders of `server.root` as the repositories acme/FOLDER, each with the revision main."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.asked.append(path)
        name, action, revision, file = [*path.partition("/acme/")[2].split("/", 3), "", "", ""][:4]
        folder = self.server.root / name
        if not name or not folder.is_dir():
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif revision not in ("", "main", COMMIT):
            self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif action == "resolve":
            content = (folder / file).read_bytes()
            self.answer(200, content, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()})
        else:
            files = {str(each.relative_to(folder)): each for each in folder.rglob("*.*")}
            tree = [{"type": "file", "path": n, "size": f.stat().st_size, "oid": n} for n, f in files.items()]
            info = {"id": f"acme/{name}", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            self.answer(200, json.dumps(tree if action == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked = tmp_path / "hub", []
        write_tiny_model(server.root / "tiny", tokenizer=True)
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_download_shows_progress_skips_the_rest_and_is_never_asked_about_again(hub):
    for extra in ("pytorch_model.bin", "modeling_own.py", "consolidated.safetensors"):
        (hub.root / "tiny" / extra).write_text(extra)
    reports = []
    path = resolve("acme/tiny", progress=lambda *report: reports.append(report))
    size = (path / "model.safetensors").stat().st_size
    assert reports[-1] == ("downloading", size, size)
    assert {file.suffix for file in path.iterdir() if file.stem != "model"} == {".json", ".jinja"}
    hub.asked.clear()
    assert resolve("acme/tiny") == resolve("acme/tiny", COMMIT) == path
    assert hub.asked == []


def test_an_interrupted_download_is_completed(hub):
    weights = resolve("acme/tiny") / "model.safetensors"
    weights.resolve().unlink()
    weights.unlink()
    assert open_checkpoint(resolve("acme/tiny")).spec.vocab_size == 384


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    edit_json(hub.root / "tiny" / "config.json", model_type="mamba")
    with pytest.raises(StartError, match="'mamba' is not supported"):
        resolve("acme/tiny")
    assert not any(path.endswith(".safetensors") for path in hub.asked)


def test_one_gguf_file_is_fetched_from_among_many(hub):
    (hub.root / "quants" / "small").mkdir(parents=True)
    for name in ("small/m[Q4].gguf", "m-Q8.gguf"):
        (hub.root / "quants" / name).write_text(name)
    path = resolve("acme/quants/small/m[Q4].gguf")
    assert path.read_text() == "small/m[Q4].gguf"
    assert not any("Q8" in asked for asked in hub.asked)
    hub.asked.clear()
    assert (resolve("acme/quants/small/m[Q4].gguf"), hub.asked) == (path, [])
    with pytest.raises(StartError, match=r"name the file: acme/quants/FILE\.gguf"):
        resolve("acme/quants")


QUANTS = (
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K.gguf", "m-IQ4_XS.gguf", "m-BF16.gguf", "mmproj-F16.gguf"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf", "m.f16.gguf"),
)


@pytest.fixture
def quants(hub):
    (hub.root / "quants" / "Q8_0").mkdir(parents=True)
    for name in QUANTS:
        (hub.root / "quants" / name).write_text(name)


@pytest.mark.parametrize(
    ("tag", "files"),
    [("Q4_K_M", [0]), ("ud-q4_k_m", [1]), ("Q4_K", [2]), ("Q8_0", [6, 7]), ("F16", [8])],
)
def test_a_quantization_names_its_files(hub, quants, tag, files):
    path = resolve(f"acme/quants:{tag}")
    assert path.read_text() == QUANTS[files[0]]
    fetched = {asked.partition(f"{COMMIT}/")[2] for asked in hub.asked if asked.endswith(".gguf")}
    assert fetched == {QUANTS[index] for index in files}
    hub.asked.clear()
    assert (resolve(f"acme/quants:{tag}"), hub.asked) == (path, [])


def test_a_quantization_that_is_missing_lists_the_others(quants):
    with pytest.raises(
        StartError, match=r"no GGUF file in Q4_XS; it has: m\.f16\.gguf, .*-00001-of-00002\.gguf$"
    ):
        resolve("acme/quants:Q4_XS")


def test_a_model_is_described_without_fetching_its_weights(hub, capsys):
    assert check_model("acme/tiny", None) == 0
    assert "a supported llama model" in capsys.readouterr().out
    assert not any(path.endswith(".safetensors") for path in hub.asked)
    assert open_checkpoint(resolve("acme/tiny")).spec.vocab_size == 384


def test_an_adapter_comes_from_the_hub(hub):
    write_tiny_adapter(hub.root / "tuned", hub.root / "tiny")
    assert len(read_adapter("acme/tuned", open_checkpoint(hub.root / "tiny").spec).matrices) == 14
    with pytest.raises(StartError, match="is an adapter"):
        resolve("acme/tuned")


@pytest.mark.parametrize(
    ("model", "revision", "reason"),
    [
        ("acme/typo", None, "neither a folder nor a repository"),
        ("acme/tiny", "v2", "no revision 'v2'"),
        ("acme/tiny/typo.gguf", None, r"lacks the file typo\.gguf"),
    ],
)
def test_what_the_hub_lacks_is_named(hub, model, revision, reason):
    with pytest.raises(StartError, match=reason):
        resolve(model, revision)


def test_offline_without_a_cached_copy_says_so(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartError, match="not in the cache, and HF_HUB_OFFLINE is set"):
        resolve("acme/tiny")


def test_a_large_vocabulary_asks_the_hub_nothing(hub):
    """For over 100,000 tokens, transformers may look the model up to see whether it is Mistral's."""
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": [f"t{n}" for n in range(100_001)], "merges": []}
    metadata = {"general.architecture": "qwen2"} | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}
    gguf_tokenizer(metadata).save_pretrained(hub.root / "tiny")
    assert len(load_tokenizer(hub.root / "tiny").pretrained) == 100_001
    assert hub.asked == []
