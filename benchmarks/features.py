"""What features cost or gain over HTTP, each against the same server without it.

python -m benchmarks.features [sixteen] [arrival] [edit] [traces]
"""

import argparse
import difflib
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import yaml

from benchmarks.contenders import serving, slotwise_command
from benchmarks.workloads import WORKLOADS, stream_from

NUM_ADAPTERS, RANK = 8, 16
LONGEST_CHAIN = {
    "repeat_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1, "dry_multiplier": 0.8,
    "top_n_sigma": 4, "dynatemp_range": 0.3, "tfs_z": 0.95, "typical_p": 0.95, "min_p": 0.01,
    "xtc_probability": 0.5,
}  # fmt: skip
_RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 24}, "count": {"type": "integer"}},
    "required": ["name", "count"],
    "additionalProperties": False,
}
SCHEMA = {"json_schema": {"type": "array", "items": _RECORD, "minItems": 50}}  # longer than the output


def write_adapters(model: str, folder: Path) -> Path:
    """Random adapters on all seven matrices of each layer, and a config file that declares them."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    from model_runtime.models.checkpoint import resolve

    base = AutoModelForCausalLM.from_pretrained(resolve(model))
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules="all-linear"))
    adapted.peft_config["default"].base_model_name_or_path = model
    adapters = {f"adapter{number}": {"source": str(folder / str(number))} for number in range(NUM_ADAPTERS)}
    for adapter in adapters.values():
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.01)
        adapted.save_pretrained(adapter["source"], save_embedding_layers=False)
    config = folder / "config.yaml"
    config.write_text(yaml.safe_dump({"adapters": adapters}))
    return config


def sixteen(model: str, rounds: int) -> None:
    workload = WORKLOADS["sixteen"]
    cases: dict[str, list[dict[str, Any]]] = {
        "plain": [{}],
        "the longest sampler chain": [LONGEST_CHAIN],
        "a JSON schema": [SCHEMA],
        f"{NUM_ADAPTERS} adapters": [{"model": f"adapter{number}"} for number in range(NUM_ADAPTERS)],
    }
    rates: dict[str, list[float]] = {name: [] for name in cases}
    with tempfile.TemporaryDirectory() as folder:
        # Without speculation, which would speed up a schema's repeated keys and hide what the mask costs.
        flags = f"--config {write_adapters(model, Path(folder))} --no-speculation"
        with serving(slotwise_command(model, flags)) as server:
            for turn in range(rounds + 1):  # the first turn loads the adapters
                for name, extras in cases.items():
                    bodies = workload.bodies((name, turn))
                    bodies = [body | extras[index % len(extras)] for index, body in enumerate(bodies)]
                    rates[name].append(workload.tokens_per_s(workload.run(server.url, bodies)))
    for name, values in rates.items():
        share = statistics.median(
            rate / plain for rate, plain in zip(values[1:], rates["plain"][1:], strict=True)
        )
        print(f"sixteen, {name}: {statistics.median(values[1:]):.1f} tokens/s, {share:.2f} of plain")


def arrival(model: str, rounds: int) -> None:
    one, long = WORKLOADS["one"], WORKLOADS["shift"]
    gaps: list[float] = []
    with serving(slotwise_command(model)) as server, ThreadPoolExecutor() as pool:
        for turn in range(rounds):
            running = pool.submit(stream_from, server.url, one.bodies(turn)[0] | {"max_tokens": 400})
            time.sleep(1)
            arrived = stream_from(server.url, long.bodies(("long", turn))[0] | {"max_tokens": 1})
            if running.result().arrivals[-1] < arrived.sent_at:
                raise RuntimeError("the stream ended before the long prompt came")
            gaps += running.result().gaps_s
    print(
        f"arrival of {long.prompt_tokens} tokens: another stream's longest gap is {1000 * max(gaps):.0f} ms"
    )


def _source_file() -> str:
    """Sixty lines of ordinary Python."""
    return "".join(Path(__file__).with_name("workloads.py").read_text().splitlines(keepends=True)[:60])


def edit(model: str, rounds: int) -> None:
    source = _source_file()
    task = (
        f"```python\n{source}```\n\nChange WINDOW to 4096. Return the whole file, with nothing else changed."
    )
    body = {"messages": [{"role": "user", "content": task}], "temperature": 0, "max_tokens": 700}
    rates: dict[str, list[float]] = {"": [], "--no-speculation": []}
    texts = set()
    for _ in range(rounds):
        for flags, values in rates.items():
            with serving(slotwise_command(model, flags)) as server:
                stream = stream_from(server.url, body)
            values.append(WORKLOADS["one"].tokens_per_s([stream]))
            texts.add(stream.text)
    if len(texts) != 1:
        raise RuntimeError("speculation changed the output")
    fast, plain = (statistics.median(values) for values in rates.values())
    likeness = difflib.SequenceMatcher(None, source.splitlines(), texts.pop().splitlines()).ratio()
    print(
        f"edit: {fast:.1f} tokens/s, {fast / plain:.2f} times {plain:.1f} without speculation; "
        f"{stream.output_tokens} identical tokens, {likeness:.0%} of lines like the file's"
    )


def traces(model: str, rounds: int) -> None:
    """Only the ingress does more with traces, and its CPU time varies far less than the whole run's."""
    exports: list[bytes] = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            exports.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response_only(200)
            self.end_headers()

    collector, workload = HTTPServer(("127.0.0.1", 0), Collector), WORKLOADS["sixteen"]
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    endpoint = f"env OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:{collector.server_port} "
    ingress_s, all_s = [], []
    for prefix in "", endpoint:
        with serving(prefix + slotwise_command(model, "--no-speculation")) as server:
            assert server.process
            processes = server.process.children(recursive=True)
            (ingress,) = (each for each in processes if "slotwise:ingress" in " ".join(each.cmdline()))
            before = {each: sum(each.cpu_times()[:2]) for each in processes}
            for turn in range(rounds):
                workload.run(server.url, workload.bodies(turn))
            used = {each: sum(each.cpu_times()[:2]) - seconds for each, seconds in before.items()}
        ingress_s.append(used[ingress])
        all_s.append(sum(used.values()))
    if not exports:
        raise RuntimeError("no span arrived")
    print(
        f"traces in sixteen: the ingress takes {ingress_s[0]:.2f} s without and {ingress_s[1]:.2f} s with, "
        f"a change of {(ingress_s[1] - ingress_s[0]) / all_s[0]:.2%} of the server's CPU time"
    )


def main() -> None:
    parts = {
        "sixteen": (sixteen, "135M"),
        "arrival": (arrival, "135M"),
        "edit": (edit, "360M"),
        "traces": (traces, "135M"),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--model", help="by default SmolLM2-135M-Instruct, and 360M for edit")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        if name not in parts:
            parser.error(f"no part is called {name}")
        run, size = parts[name]
        run(arguments.model or f"HuggingFaceTB/SmolLM2-{size}-Instruct", arguments.rounds)


if __name__ == "__main__":
    main()
