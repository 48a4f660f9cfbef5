"""From a body's fields to `GenerationRequest`s. Every generating route builds its requests here."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from model_runtime.context import ANCHOR_TOKENS, resolve_context
from model_runtime.request import GenerationRequest, InvalidRequest
from model_runtime.sampling.chain import ineffective_settings
from model_runtime.sampling.grammar import validate_grammar
from model_runtime.sampling.presets import preset_values
from model_runtime.settings import Grammar, Settings
from serve_app.config.fields import SPELLINGS, parse_settings, show
from serve_app.generation.catalog import ModelText, Target
from serve_app.http.body import Fields
from serve_app.tenants.access import Caller

MAX_CHOICES = 256
_MOST_REPORTED = 128  # names in `ignored`, and characters of each

# Fields of the three dialects that do nothing here. Unlike unknown ones, they pass --strict-fields.
INERT_FIELDS = frozenset({
    "user", "store", "metadata", "service_tier", "safety_identifier", "prediction", "verbosity", "moderation",
    "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "reasoning_effort",
    "id_slot", "slot_id", "n_indent", "n_cache_reuse", "penalize_nl", "t_max_predict_ms", "timings_per_token",
    "return_progress", "pad_id", "end_id", "length_penalty", "stream_options",
})  # fmt: skip


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: Sequence[int]
    text: str | None = None  # as it was sent, if that was text and is whole
    default_keep: int = ANCHOR_TOKENS
    truncated_tokens: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """The requests to run, one for each prompt, and what their response has to say about them."""

    model: str
    prompts: Sequence[Prompt]
    requests: list[GenerationRequest]
    adjusted: list[dict[str, int]]  # for each prompt
    ignored: list[str]


class Draft:
    """Takes the settings out of `body`. A route then takes its own fields and asks for the `plan`."""

    def __init__(
        self,
        request_id: str,
        body: Fields,
        caller: Caller,
        target: Target,
        text: ModelText,
        window: int,
        strict: bool,
    ) -> None:
        self.id, self.body, self.text, self.window = request_id, body, text, window
        self._caller, self._target, self._strict = caller, target, strict
        self._deadline = time.time() + target.model.config.request_timeout

        given = {name: body.unread.pop(name) for name in list(body.unread) if name in SPELLINGS}
        if isinstance(given.get("logit_bias"), list | dict):
            given["logit_bias"] = self._bias_by_id(given["logit_bias"])
        asked = parse_settings(given)
        self.settings = settle(target.model.config.defaults, asked, text)
        self._spellings = {SPELLINGS[name]: name for name, value in given.items() if value not in ("", {})}
        self._named_cap = asked.get("max_tokens") is not None
        self.n_ctx = min(self.settings.n_ctx or window, window)
        text.codec.check_ids((token for token, _ in self.settings.logit_bias), "logit_bias")
        if self.settings.grammar:
            self._check_grammar(self.settings.grammar, self.spelling("grammar"))

    def spelling(self, setting: str) -> str:
        """The name under which the sender gave a setting."""
        return self._spellings.get(setting, setting)

    def constrain(self, grammar: Grammar, param: str) -> None:
        self._check_grammar(grammar, param)
        self.settings = replace(self.settings, grammar=grammar)

    def check_batch(self, num_prompts: int) -> None:
        if num_prompts * self.settings.n > MAX_CHOICES:
            param = self.spelling("n") if self.settings.n > 1 else "prompt"
            raise InvalidRequest(f"`n` times the number of prompts must be at most {MAX_CHOICES}.", param)

    def too_long(self, param: str, num_tokens: int | None) -> InvalidRequest:
        size = "far more tokens" if num_tokens is None else f"{num_tokens} tokens"
        if self.settings.truncation == "auto":
            advice = "That is without every turn that can be dropped."
        else:
            advice = 'Shorten it, or set `truncation` to "auto".'
        message = (
            f"This model's maximum context length is {self.n_ctx} tokens, but the prompt has {size}. {advice}"
        )
        return InvalidRequest(message, param, "context_length_exceeded")

    def plan(
        self,
        prompts: Sequence[Prompt],
        *,
        prompt_logprobs: bool = False,
        visible_tokens: frozenset[int] = frozenset(),
    ) -> Plan:
        ignored = [*self._ineffective(), *unused_fields(self.body, self._strict)]
        config, asked_tokens = self._target.model.config, self.settings.max_tokens
        ceiling = min(config.max_output_tokens, self._caller.max_output_tokens or config.max_output_tokens)
        max_tokens = min(config.default_max_tokens if asked_tokens is None else asked_tokens, ceiling)
        lowered = {"max_tokens": max_tokens} if self._named_cap and max_tokens != asked_tokens else {}
        # 31 bits, so that any client can send a reported seed back.
        seed = secrets.randbits(31) if self.settings.seed is None else self.settings.seed

        requests, adjusted = [], []
        for index, prompt in enumerate(prompts):
            context, clamped = resolve_context(
                self.settings, self.window, len(prompt.tokens), prompt.default_keep
            )
            adjusted.append(lowered | clamped)
            requests.append(
                GenerationRequest(
                    request_id=self.id if len(prompts) == 1 else f"{self.id}-{index}",
                    prompt=tuple(prompt.tokens),
                    settings=self.settings,
                    context=context,
                    seed=seed,
                    max_tokens=max_tokens,
                    deadline=self._deadline,
                    share=self._caller.share,
                    key_name=self._caller.key_name,
                    adapter=self._target.adapter,
                    prompt_logprobs=prompt_logprobs,
                    visible_tokens=visible_tokens,
                )
            )
        return Plan(
            model=self._target.name, prompts=prompts, requests=requests, adjusted=adjusted, ignored=ignored
        )

    def _check_grammar(self, grammar: Grammar, param: str) -> None:
        try:
            validate_grammar(grammar)
        except InvalidRequest as error:
            raise InvalidRequest(error.message, param, error.code) from None

    def _bias_by_id(self, biases: list[Any] | dict[str, Any]) -> list[Any]:
        """llama.cpp also takes text in place of an id, and biases each of its tokens."""
        size = self.text.codec.vocabulary.size
        if len(biases) > size:
            raise InvalidRequest(
                f"`logit_bias` has more entries than the {size} tokens there are.", "logit_bias"
            )
        if isinstance(biases, dict):
            return list(biases.items())
        pairs: list[Any] = []
        for pair in biases:
            if isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str) and len(pair[0]) <= 256:
                pairs += [[token, pair[1]] for token in self.text.codec.encode(pair[0])]
            else:
                pairs.append(pair)
        return pairs

    def _ineffective(self) -> list[str]:
        settings = self.settings
        idle = [name for names, used in _companions(settings) if not used for name in names]
        # A neutral value of an idle setting asked for nothing, so nothing was lost.
        idle = [n for n in idle if n in self._spellings and getattr(settings, n) != getattr(_NEUTRAL, n)]
        return [self.spelling(name) for name in (*ineffective_settings(settings), *idle)]


_NEUTRAL = Settings()


def _companions(settings: Settings) -> list[tuple[tuple[str, ...], object]]:
    """Settings that only tune another, and whether that one is on."""
    return [
        (("dynatemp_exponent",), settings.dynatemp_range),
        (("xtc_threshold",), settings.xtc_probability),
        (
            ("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
            settings.dry_multiplier,
        ),
        (("mirostat_tau", "mirostat_eta"), settings.mirostat),
        (("samplers",), not settings.mirostat),
        (("post_sampling_probs",), settings.top_logprobs is not None),
        (("n_discard", "max_shifts"), settings.context_shift),
        (("n_keep",), settings.context_shift or settings.truncation == "auto"),
        (("grp_attn_w",), settings.grp_attn_n > 1),
    ]


def settle(defaults: dict[str, Any], asked: dict[str, Any], text: ModelText) -> Settings:
    """A request's value beats the model's configured default, which beats the preset."""
    values = defaults | asked
    return Settings(**preset_values(values.get("preset", _NEUTRAL.preset), text.generation_defaults) | values)


def unused_fields(body: Fields, strict: bool) -> list[str]:
    """The fields that had no effect. Raises for an unknown one if `strict`."""
    for name in body.unread:
        if strict and name not in INERT_FIELDS:
            raise InvalidRequest(f"This route has no field {show(name)}.", name[:256], "unknown_parameter")
    # Bounded, since a response may repeat them for each choice.
    return [name[:_MOST_REPORTED] for name in islice(chain(body.ignored, body.unread), _MOST_REPORTED)]
