"""Record the fixtures of a release, by running the code on PYTHONPATH. README.md has the command."""

import codecs
import json
import logging
import re
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import tests

HERE = Path(__file__).resolve().parent
tests.__path__.append(str(HERE.parent))  # a release may be older than this folder

from tests.release import cases, internals, observe  # noqa: E402

# A valid value for each option that is not its default, where its type does not suggest one.
VALUES = cases.SETTINGS | {
    "host": "localhost", "ray_address": "auto", "replicas": "0:3", "ingress_replicas": "2:3",
    "model": "owner/name", "weights": "fp32", "kernels": "reference", "gpu_fraction": 0.5,
    "adapters": ["tuned=owner/tuned"], "samplers": "top_k;temperature", "logit_bias": ["5+1.5", "6-inf"],
    "revision": "v1", "tenants": "t.yaml", "usage_log": "u.jsonl", "dump_dir": "dumps",
    "chat_template": "t.jinja",
}  # fmt: skip
ENCODINGS = {
    "utf-8-bom": (codecs.BOM_UTF8, "utf-8"),
    "utf-16-le": (b"", "utf-16-le"),
    "utf-16-be": (b"", "utf-16-be"),
    "utf-16-le-bom": (codecs.BOM_UTF16_LE, "utf-16-le"),
    "utf-16-be-bom": (codecs.BOM_UTF16_BE, "utf-16-be"),
    "utf-32-le-bom": (codecs.BOM_UTF32_LE, "utf-32-le"),
    "utf-32-be-bom": (codecs.BOM_UTF32_BE, "utf-32-be"),
}


def write(path, rows):
    path.write_text("".join(json.dumps(case, separators=(",", ":")) + "\n" for case in rows))


def record_files(release):
    for kind, read in (("config", observe.config_file), ("tenants", observe.tenants_file)):
        text = (release / kind / "text.yaml").read_text().replace("\n", "\r\n")
        for name, (mark, encoding) in ENCODINGS.items():
            (release / kind / f"text-{name}.yaml").write_bytes(mark + text.encode(encoding))
        paths = sorted((release / kind).glob("*.yaml"))
        write(release / f"{kind}.jsonl", ({"file": f"{kind}/{p.name}", "pinned": read(p)} for p in paths))


def option_cases():
    """Each spelling of each option: as a flag, a variable and a key."""
    old = find_spec("serve_app.config_sources")
    table = __import__("serve_app.options" if old else "serve_app.config.options", fromlist=["OPTIONS"])
    for option in table.OPTIONS:
        value = VALUES.get(option.name, ["a", "b"] if option.shape == "list" else 3)
        for flag in filter(None, (*option.flags, option.negative_flag)):
            items = value if isinstance(value, list) else [value]
            valued = [str(word) for item in items for word in (flag, item)]
            if option.shape != "switch":
                yield {"flags": valued}
            if option.shape in ("switch", "optional value"):
                yield {"flags": [flag]}
        for key in (key for key, (owner, _) in table.KEYS.items() if owner is option):
            for given in (True, False) if option.shape == "switch" else (value,):
                text = given if isinstance(given, str) else json.dumps(given)
                yield {"variables": {f"SLOTWISE_{key.upper()}": text}}
                yield {"flags": ["--config", "config.yaml"], "file": {key: given}}
    yield {"flags": ["owner/name", "--port=9", "-t", "-1", "-np", "auto", "--seed", "-1"]}
    yield {"variables": {"SLOTWISE_ALIAS": "a,b", "SLOTWISE_STOP": "a,b", "SLOTWISE_PORT": ""}}
    yield {"variables": {"SLOTWISE_URL": "unused", "SLOTWISE_CACHE_DIR": "unused"}}
    yield {
        "flags": ["--top-k", "1"],
        "variables": {"SLOTWISE_CONFIG": "config.yaml", "SLOTWISE_TOP_K": "2", "SLOTWISE_N_KEEP": "2"},
        "file": {"top_k": 3, "n_keep": 3, "seed": 3},
    }


def changes(config, default):
    if isinstance(config, dict) and isinstance(default, dict):
        changed = {key: value for key, value in config.items() if key not in default or value != default[key]}
        return {key: changes(value, default.get(key)) for key, value in changed.items()}
    if isinstance(config, list) and isinstance(default, list) and len(config) == len(default):
        return list(map(changes, config, default))
    return config


def record_options(release, folder):
    """The first case pins every default, and the others only what they change."""
    default = observe.option({}, folder)
    rows = (case | {"pinned": changes(observe.option(case, folder), default)} for case in option_cases())
    write(release / "options.jsonl", [{"pinned": default}, *rows])
    commands = []
    for words in ([], ["serve"], ["chat"], ["keys", "new"], ["check"], ["replay"]):
        listed = re.findall(r"^  (-.*?)(?:  |$)", observe.command(*words, "--help")[1], re.MULTILINE)
        flags = [part.split()[0] for line in listed for part in line.split(", ")]
        commands.append({"command": words, "flags": flags})
    write(release / "commands.jsonl", commands)


def record_dump(release, folder):
    """One draw that has every array and every stage that a chain can hold together."""
    from slotwise_kernels.sampling import Chain, Draw, Drawn, Edits, Kind, Stage

    package = "self_check." if find_spec("model_runtime.sampling.self_check") else ""
    dumps = __import__(f"model_runtime.sampling.{package}dumps", fromlist=["Fault"])
    values = [
        (1.1, 0.1, 0.1),
        (),
        (0.9, 0.2, 1),
        (3,),
        (40,),
        (0.99,),
        (0.98,),
        (0.97,),
        (0.02,),
        (1, 0.1, 1),
    ]
    stages = [Stage(Kind(kind), *map(float, given)) for kind, given in enumerate(values)]
    chain = Chain((*stages, Stage(Kind.MIROSTAT_2, 5.0, 0.1)), 2, 2, True)
    logits = np.random.RandomState(0).normal(0, 1, 64).astype("f4")
    best = np.argsort(-logits).astype("i4")
    bias, seen, repeats = (Edits(best[i : i + 1], np.array([v], "f4")) for i, v in enumerate((-np.inf, 2, 1)))
    draw = Draw(7, 1, 3, chain, bias, b"\xfe" * 8, seen, repeats, mirostat_mu=10.0)
    fault = dumps.Fault(logits, draw, Drawn(1, -1.0, ((1, -1.0),), 9.5, candidates=3), "an example")
    shutil.copyfile(dumps.save_fault(fault, folder), release / "dump.safetensors")
    pinned = observe.replay(release / "dump.safetensors")
    write(release / "dumps.jsonl", [{"file": "dump.safetensors", "pinned": pinned}])


def pinned_answer(clients, case, refused=False):
    pinned, only = observe.answer(clients, case), case.pop("only", None)
    if (pinned["status"] >= 400) != refused:
        print(f"Unexpected status {pinned['status']}: {json.dumps(case)[:300]}")
    if only:
        del pinned["headers"]
        for part in ("types", "values"):
            pinned[part] = {path: value for path, value in pinned[part].items() if re.fullmatch(only, path)}
    return case | {"pinned": pinned}


def record_service(release, folder):
    from model_runtime.settings import DECLARATIONS

    spellings = {name: (name, *declared.aliases) for name, declared in DECLARATIONS.items()}
    with observe.servers(release, folder) as clients:
        write(release / "answers.jsonl", (pinned_answer(clients, case) for case in cases.answers()))
        write(release / "settings.jsonl", (pinned_answer(clients, c) for c in cases.settings(spellings)))
        write(release / "errors.jsonl", (pinned_answer(clients, c, True) for c in cases.errors(spellings)))
        billed = (case | {"pinned": observe.usage_record(clients, case, folder)} for case in cases.billed())
        write(release / "usage.jsonl", billed)
        observe.cause_metrics(clients)
        found = observe.metrics(clients)
        print("Without series:", [name for name in found if not found[name]["samples"]])
        (release / "metrics.json").write_text(json.dumps(found, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    release = HERE / sys.argv[1]
    print(f"Recording {sys.modules[internals.main.__module__].__file__} into {release}")
    logging.disable(logging.WARNING)  # each refused request would log a line
    shutil.copytree(HERE / "inputs", release, dirs_exist_ok=True)
    record_files(release)
    for record in (record_options, record_service, record_dump):
        with tempfile.TemporaryDirectory() as scratch:
            record(release, Path(scratch))
