"""OpenVINO GenAI behind the least HTTP that `make bench` needs. Run it with a Python that has that package.

python benchmarks/openvino_peer.py EXPORTED_MODEL --port N --window N
"""

import argparse
import itertools
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

Request = tuple[dict[str, Any], queue.SimpleQueue[int]]  # a body, and where the counts of new tokens go


def generate(pipeline: Any, inbox: queue.SimpleQueue[Request]) -> None:
    running: list[tuple[Any, queue.SimpleQueue[int]]] = []
    numbers = itertools.count()
    while True:
        while not running or not inbox.empty():
            body, counts = inbox.get()
            config = genai.GenerationConfig(
                max_new_tokens=body["max_tokens"], do_sample=True, rng_seed=body["seed"],
                **{name: body[name] for name in ("temperature", "top_k", "top_p", "ignore_eos")},
            )  # fmt: skip
            prompt = openvino.Tensor(np.array([body["prompt"]], np.int64))
            running.append((pipeline.add_request(next(numbers), prompt, config), counts))
        pipeline.step()
        for handle, counts in running:
            while handle.can_read():
                counts.put(sum(len(output.generated_ids) for output in handle.read().values()))
        running = [each for each in running if each[0].get_status() == genai.GenerationStatus.RUNNING]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--window", type=int, required=True)
    arguments = parser.parse_args()
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1  # GB
    pipeline = genai.ContinuousBatchingPipeline(arguments.model, scheduler, "CPU")
    inbox: queue.SimpleQueue[Request] = queue.SimpleQueue()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if len(body["prompt"]) + body["max_tokens"] > arguments.window:
                return self.send_error(501, "There is no context shift")
            self.do_GET()
            counts, total = queue.SimpleQueue[int](), 0
            inbox.put((body, counts))
            while total < body["max_tokens"]:
                if count := counts.get():
                    total += count
                    self.wfile.write(b'data: {"choices": [{"text": "."}]}\n\n')
            usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": total}
            self.wfile.write(f"data: {json.dumps({'usage': usage})}\n\n".encode())

    threading.Thread(target=generate, args=(pipeline, inbox), daemon=True).start()
    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer(("127.0.0.1", arguments.port), Handler).serve_forever()


if __name__ == "__main__":
    main()
