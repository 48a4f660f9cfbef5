"""Mixed requests from several tenants, some of which hang up, and what came of each."""

import asyncio
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from benchmarks.tenant_load import Answer, Client

WINDOW = 96
NARROW_SLOTS = 2
_SHARES = {"plain": 40, "heavy": 25, "metered": 10, "narrow": 5, "funded": 12, "capped": 5, "throttled": 3}
_TEXT = "the a special method of class is called when object value name list for in not"


def tenants(requests: int) -> dict[str, dict[str, Any]]:
    """`capped` runs out of its budget about halfway, and `throttled` keeps meeting its rate limit."""
    return {
        "plain": {},
        "heavy": {"weight": 3},
        "metered": {"requests_per_minute": 10**6, "tokens_per_minute": 10**9},
        "narrow": {"max_slots": NARROW_SLOTS},
        "funded": {"tokens_per_month": 10**12},
        "capped": {"tokens_per_month": requests // 2 + 100},
        "throttled": {"requests_per_minute": 30},
    }


@dataclass(slots=True)
class Case:
    """A request with a seed, and so with one right text for each choice."""

    route: str
    body: dict[str, Any]
    texts: dict[int, str] = field(default_factory=dict)  # as the undisturbed server gave them


def make_cases(seed: int, count: int) -> list[Case]:
    chance, cases = random.Random(seed), []
    kinds: list[dict[str, Any]] = [
        {},
        {"n": 2},
        {"mirostat": 2},
        {"frequency_penalty": 0.8, "dry_multiplier": 0.8},
        {"regex": "[a-z]{3}-[0-9]{2}"},
        {"max_tokens": WINDOW, "ignore_eos": True},  # it shifts
    ]
    for _ in range(count):
        text = " ".join(chance.choices(_TEXT.split(), k=chance.randint(2, 12)))
        body = {"seed": chance.randrange(2**32), "max_tokens": chance.randint(1, 12)}
        body |= chance.choices(kinds, weights=[80, 5, 4, 4, 3, 4])[0]
        if chance.random() < 0.5:
            cases.append(Case("/v1/completions", body | {"prompt": text}))
        else:
            cases.append(
                Case("/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]})
            )
    return cases


@dataclass
class _Choices(Answer):
    """An answer that keeps its choices apart."""

    texts: dict[int, str] = field(default_factory=dict)
    finished: set[int] = field(default_factory=set)
    cut_by: str | None = None  # a stop reason that the seed does not fix

    def read(self, event: dict[str, Any]) -> None:
        super().read(event)
        for choice in event.get("choices", ()):
            text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content")
            self.texts[choice["index"]] = self.texts.get(choice["index"], "") + (text or "")
            if choice.get("finish_reason"):
                self.finished.add(choice["index"])
        for part in (event, *event.get("choices", ())):
            if (reason := (part.get("slotwise") or {}).get("stop_reason")) in ("budget", "timeout"):
                self.cut_by = reason


@dataclass(slots=True)
class Outcome:
    """What the client saw of one request. `user` names it in the usage records."""

    user: str
    tenant: str
    ending: str  # answered, hung up, disconnected, a stop reason, a status with its code, or a problem
    sent_at: float  # on the monotonic clock
    ended_at: float
    text_is_right: bool  # all of it if it was answered, and else as far as it came
    accepted: bool  # a replica is known to have had it
    tokens: tuple[int, int] | None  # prompt and output, as the response gave them


class Load:
    def __init__(self, seed: int, cases: list[Case]) -> None:
        self.outcomes: list[Outcome] = []
        self._seed, self._cases = seed, cases

    async def learn_texts(self, client: Client) -> None:
        """Ask for each case once, alone, before any fault."""
        for number, case in enumerate(self._cases):
            answer = _Choices()
            await client.post("plain", case.route, case.body | {"user": f"calm-{number}"}, answer)
            if answer.status != 200 or answer.cut_by:
                raise RuntimeError(f"{case.body} fails without any fault: {answer.final}")
            case.texts = answer.texts

    async def run(self, client: Client, numbers: Iterator[int], *, hang_ups: bool) -> None:
        """One of the clients that share `numbers`. The seed and the number fix each request."""
        for number in numbers:
            chance = random.Random(f"{self._seed}-{number}")
            (tenant,) = chance.choices(list(_SHARES), list(_SHARES.values()))
            case, stream = chance.choice(self._cases), chance.random() < 0.6
            luck = chance.random() if hang_ups else 0.5
            events = 1 if stream and luck < 0.05 else 0
            patience_s = chance.uniform(0, 0.3) if luck > 0.96 else None
            body = case.body | {"stream": stream, "user": f"request-{number}"}
            while not (outcome := await _send(client, tenant, case, body, events, patience_s)):
                await asyncio.sleep(0.5)
            self.outcomes.append(outcome)


async def _send(
    client: Client, tenant: str, case: Case, body: dict[str, Any], events: int, patience_s: float | None
) -> Outcome | None:
    """None if nothing listens on the port, so that the request was not sent."""
    answer, sent_at, patience = _Choices(), time.monotonic(), asyncio.timeout(patience_s)
    try:
        async with patience:
            await client.post(tenant, case.route, body, answer, events=events)
        ending = _ending(answer, len(case.texts), hung_up=bool(events))
    except aiohttp.ClientConnectorError:
        return None
    except TimeoutError:
        ending = "hung up" if patience.expired() else "hung"
    except (aiohttp.ClientError, OSError):
        ending = "disconnected"
    if ending == "answered":
        right = answer.texts == case.texts
    else:  # the end may have cut a character in two
        right = all(
            case.texts[index].startswith(text.rstrip("\ufffd")) for index, text in answer.texts.items()
        )
    usage = answer.final.get("usage")
    tokens = (usage["prompt_tokens"], usage["completion_tokens"]) if usage else None
    accepted = bool(usage) or any(answer.texts.values())
    return Outcome(body["user"], tenant, ending, sent_at, time.monotonic(), right, accepted, tokens)


def _ending(answer: _Choices, choices: int, *, hung_up: bool) -> str:
    if error := answer.final.get("error"):
        where = "in its stream" if answer.status == 200 else answer.status
        return f"{where} {error.get('code')}" + ("" if answer.status == 429 else f": {error['message']}")
    if "usage" in answer.final and len(answer.finished) == choices:
        return answer.cut_by or "answered"
    return "hung up" if hung_up else "cut short"
