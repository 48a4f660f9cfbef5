"""Batches as a user of OpenAI's client makes them."""

import json

import openai

from tests.local_server import eventually

COMPLETIONS = "/v1/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def client_of(server, tenant):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=f"key-{tenant}", max_retries=0)


def line(custom_id, url=COMPLETIONS, **body):
    body = {"prompt": f"Line {custom_id}", "max_tokens": 3, "seed": 1} | body if url == COMPLETIONS else body
    return json.dumps({"custom_id": str(custom_id), "method": "POST", "url": url, "body": body})


def upload(client, content):
    content = content if isinstance(content, bytes) else "\n".join([*content, ""]).encode()
    return client.files.create(file=("requests.jsonl", content), purpose="batch")


def start(client, content, endpoint=COMPLETIONS, **options):
    file = upload(client, content)
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options)


def finish(client, batch):
    """The batch once it has ended, the lines of its output file, and those of its error file."""
    eventually(lambda: client.batches.retrieve(batch.id).status in ENDED, 120)
    batch = client.batches.retrieve(batch.id)
    output, errors = (
        [json.loads(text) for text in client.files.content(file_id).content.splitlines()] if file_id else []
        for file_id in (batch.output_file_id, batch.error_file_id)
    )
    counts = batch.request_counts
    assert (counts.completed, counts.failed) == (len(output), len(errors))
    assert counts.total == len(output) + len(errors)
    return batch, output, errors


def ids(results):
    return [result["custom_id"] for result in results]


def codes(errors):
    return [error["error"]["code"] for error in errors]
