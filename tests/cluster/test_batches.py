"""A batch on real Ray, through a crash and a restart."""

import openai

from tests.batches.parts import finish, ids, line, start
from tests.servers import Server, free_port, wait_until
from tests.tiny_models import write_tiny_model

NUM_LINES = 400


def test_a_batch_outlives_its_ingress_and_its_server(tmp_path):
    model, port = write_tiny_model(tmp_path / "tiny", tokenizer=True), free_port()
    # The default database, which is named by the port.
    options = {"port": port, "env": {"SLOTWISE_STATE_DIR": str(tmp_path / "state")}}
    arguments = (model, "--slots", 2, "--threads", 1)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    settings = {"max_tokens": 100, "ignore_eos": True}

    def wait_for_more_than(count):
        def answered():
            try:
                now = client.batches.retrieve(batch.id).request_counts.completed
            except openai.APIConnectionError:
                return 0
            return now if now > count else 0

        return wait_until(answered, "more answers", interval_s=0.02)

    with Server(*arguments, **options) as server:
        batch = start(client, [line(n, seed=n, **settings) for n in range(NUM_LINES)])
        count = wait_for_more_than(0)
        server.replicas("ingress")[0].kill()
        count = wait_for_more_than(wait_for_more_than(count))
        assert count < NUM_LINES, "the batch ended too soon to be interrupted"
    with Server(*arguments, **options) as server:
        ended, output, _ = finish(client, batch)
        assert (ended.status, ids(output)) == ("completed", [str(n) for n in range(NUM_LINES)])
        for n in range(0, NUM_LINES, 20):
            direct = client.completions.create(model="tiny", prompt=f"Line {n}", seed=n, extra_body=settings)
            assert output[n]["response"]["body"]["choices"][0]["text"] == direct.choices[0].text
        wait_until(
            lambda: server.client.get("/v1/usage").json()["data"][0]["requests"] >= NUM_LINES + 20, "bills"
        )
