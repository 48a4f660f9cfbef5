"""The status page in headless Chromium, against a real server."""

import contextlib
import json
import re

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from serve_app.config.server import ModelConfig, ServerConfig
from tests.local_server import local_server
from tests.ops.programs import program
from tests.vision.models import file_of, image_part, noise

MARKUP = '<img src=x onerror="window.ran=1"><b>bold</b> &amp; é'
ENDLESS = {"prompt": "Go on", "n_ctx": 64, "n_keep": 6, "n_discard": 8, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def server(tiny_model, secrets):
    options = {"slots": 2, "kv_tokens": 4096, "threads": 1, "max_output_tokens": 10**8, "n_predict": -1}
    model = ModelConfig(model=str(tiny_model), aliases=["chat"], **options)
    with local_server(ServerConfig(models=[model], tenants=secrets.tenants)) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=["--disable-gpu"])


@pytest.fixture
def page(browser, server):
    """A page that must throw nothing, break no rule of its policy, and ask no other origin."""
    faults = []
    page = browser.new_page()
    page.set_default_timeout(60_000)
    page.on("pageerror", faults.append)
    page.on(
        "console", lambda entry: re.search("Content.Security|Trusted", entry.text) and faults.append(entry)
    )
    page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request))
    page.goto(server.url)
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def sign_in(page, secrets):
    def as_tenant(tenant):
        page.get_by_label("API key").fill(secrets.key(tenant))
        page.get_by_role("button", name="Use key").click()
        expect(page.get_by_role("status")).to_have_text("Live")

    return as_tenant


@pytest.fixture
def hold_slot(server, secrets):
    with contextlib.ExitStack() as streams:

        def as_tenant(tenant):
            options = {"json": ENDLESS, "headers": secrets.headers(tenant), "timeout": 120}
            streams.enter_context(httpx.stream("POST", f"{server.url}/v1/completions", **options))

        yield as_tenant


def send(page, message, **settings):
    for name, value in settings.items():
        page.get_by_label(name, exact=True).fill(str(value))
    page.get_by_label("Message").fill(message)
    page.get_by_label("Message").press("Enter")


def add_fields(page, **fields):
    """Gives the page's chat requests fields that its form lacks, to steer a model with random weights."""
    page.route(
        "**/v1/chat/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
    )


def test_the_page_needs_no_key_and_its_figures_do(page, sign_in):
    expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")

    sign_in("app")
    page.reload()
    expect(page.locator("#capacity")).to_have_text("of 2")
    expect(page.get_by_label("Model")).to_have_value("chat")

    page.get_by_label("API key").fill("wrong")
    page.get_by_label("API key").press("Enter")
    expect(page.get_by_role("status")).to_have_text("Key needed")
    expect(page.locator("#slots tbody")).to_have_count(0)


def test_slots_queue_and_throughput_are_live(page, sign_in, hold_slot):
    sign_in("admin")
    for tenant in ("app", "app", "app"):
        hold_slot(tenant)

    expect(page.locator("#busy")).to_have_text("2")
    expect(page.locator("#waiting")).to_have_text("1")
    expect(page.locator("#throughput")).to_have_text(re.compile("^[1-9]"))
    expect(page.locator(".slot .dropped")).to_have_count(2)
    for row in page.locator(".slot").all_inner_texts():
        tenant, _, *figures = row.replace(",", "").split()
        kept, dropped, active, window, shifts = map(int, figures)
        assert (tenant, kept, window, dropped) == ("app", 6, 64, 8 * shifts)
        assert window - 8 <= kept + active <= window + 1

    hold_slot("admin")
    sign_in("app")
    expect(page.locator("#slots")).to_contain_text("1 held by other tenants")
    expect(page.locator("#status")).not_to_contain_text("admin")


def test_chat_sends_its_settings_and_history(page, sign_in, server, secrets):
    sign_in("app")
    add_fields(page, ignore_eos=True)
    settings = {"temperature": 0.7, "top_k": 20, "seed": 5, "max_tokens": 80, "n_ctx": 64}

    send(page, "Hello", **settings)

    expect(page.locator(".outcome")).to_contain_text(re.compile(r"^80 tokens.*max_tokens.*\d shifts.*seed 5"))
    turns = [{"role": "user", "content": "Hello"}]
    request = {"messages": turns, "ignore_eos": True, "truncation": "shift", **settings}
    direct = httpx.post(f"{server.url}/v1/chat/completions", json=request, headers=secrets.headers("app"))
    answer = direct.json()["choices"][0]["message"]["content"]
    assert page.locator(".answer").text_content() == answer

    expect(page.get_by_role("button", name="Send")).to_be_visible()
    with page.expect_request("**/v1/chat/completions") as second:
        send(page, "And?")
    turns += [{"role": "assistant", "content": answer}, {"role": "user", "content": "And?"}]
    assert second.value.post_data_json["messages"] == turns


def test_chat_sends_and_shows_a_picture(page, sign_in):
    sign_in("app")
    file = {"name": "a.png", "mimeType": "image/png", "buffer": file_of(noise(40, 30))}
    page.get_by_label("Pictures").set_input_files(file)

    with page.expect_request("**/v1/chat/completions") as sent:
        send(page, "What?")

    assert sent.value.post_data_json["messages"][0]["content"] == [
        image_part(noise(40, 30)),
        {"type": "text", "text": "What?"},
    ]
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 40)
    expect(page.locator(".outcome.bad")).to_contain_text("is a picture, but chat is served for text only")


def test_markup_from_the_model_or_the_user_stays_text(page, sign_in):
    sign_in("app")
    add_fields(page, grammar=f"root ::= {json.dumps(MARKUP, ensure_ascii=False)}")

    send(page, MARKUP)

    expect(page.locator(".outcome")).to_contain_text("ended by eos")
    assert page.locator(".user, .answer").all_text_contents() == [MARKUP, MARKUP]
    assert page.locator("#messages").locator("img, b").count() == 0
    assert page.evaluate("window.ran") is None


def test_a_refusal_shows_its_cause_and_gives_the_message_back(page, sign_in):
    sign_in("app")

    send(page, "Hello", samplers="top_k;<b>nonsense</b>")

    expect(page.locator(".outcome.bad")).to_contain_text("<b>nonsense</b>")
    expect(page.get_by_label("Message")).to_have_value("Hello")


def test_stop_frees_the_slot(page, sign_in):
    sign_in("app")
    add_fields(page, ignore_eos=True)
    send(page, "Hello", n_ctx=64)
    expect(page.locator("#busy")).to_have_text("1")

    page.get_by_role("button", name="Stop").click()

    expect(page.locator(".outcome")).to_have_text("Stopped.")
    expect(page.locator("#busy")).to_have_text("0")


@pytest.mark.parametrize("field, place", [("content", ".answer"), ("reasoning_content", ".reasoning")])
def test_a_fast_answer_is_drawn_whole_and_not_event_by_event(page, sign_in, field, place):
    """A page that lays out its growing text for each event falls behind, and then takes no click on Stop."""
    words = [f"word{number} " for number in range(2000)]
    events = "".join(f"data: {json.dumps({'choices': [{'delta': {field: word}}]})}\n\n" for word in words)
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=events))
    sign_in("app")
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable")

    send(page, "Hello")

    expect(page.locator(".outcome.bad")).to_have_text("The connection closed before the answer ended.")
    assert page.locator(place).text_content() == "".join(words)
    expect(page.locator(".outcome")).to_be_in_viewport()
    counts = {
        metric["name"]: metric["value"] for metric in devtools.send("Performance.getMetrics")["metrics"]
    }
    assert 0 < counts["LayoutCount"] < len(words) / 4


def test_trouble_stands_out_and_the_page_recovers(page, sign_in, server, secrets):
    status = httpx.get(f"{server.url}/status", headers=secrets.headers("admin")).json()
    (state,) = status["replicas"]
    troubled = state | {"step_age_s": 45, "waiting": {"app": 3}, "slots": [], "output_tokens": {}}
    sign_in("admin")

    page.route("**/status", lambda route: route.fulfill(json=status | {"replicas": [troubled]}))
    expect(page.locator("#slots .badge")).to_have_text("stalled for 45 s")
    expect(page.locator("#tenants .badge")).to_have_text("starved")
    expect(page.get_by_role("status")).to_have_text("Live")

    page.route("**/status", lambda route: route.abort())
    expect(page.get_by_role("status")).to_have_text("Offline")

    page.unroute("**/status")
    expect(page.get_by_role("status")).to_have_text("Live")


def test_a_thousand_tenants_fit_a_phones_width(page, sign_in, hold_slot):
    names = [f"a-team-with-a-long-name-{number}" for number in range(1000)]

    def crowded(route):
        status = route.fetch().json()
        for replica in status.get("replicas", ()):
            replica["waiting"] = dict.fromkeys(names, 1)
        budget = {"budget": "tokens_per_month", "key": None, "used": 90, "limit": 100, "renews": "2030-01-01"}
        route.fulfill(json=status | {"budgets": [budget | {"tenant": name} for name in names]})

    page.set_viewport_size({"width": 360, "height": 740})
    hold_slot("app")
    sign_in("admin")
    page.route("**/status", crowded)
    expect(page.locator("#waiting")).to_have_text("1,000")
    expect(page.locator("#more-budgets")).to_have_text("900 more are less used.")
    assert page.locator("#tenants tr").count() >= 1000
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("document.documentElement.scrollHeight") < 5 * 740
    page.unroute_all(behavior="ignoreErrors")
