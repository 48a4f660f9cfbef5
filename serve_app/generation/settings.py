"""Work out the settings in force for a request, and which of those that it sent have no effect."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from model_runtime.errors import InvalidRequest
from model_runtime.sampling.chain import ineffective_settings
from model_runtime.sampling.cpu_time import cpu_seconds
from model_runtime.sampling.grammar import validate_grammar
from model_runtime.sampling.presets import preset_values
from model_runtime.settings import Grammar, Settings
from serve_app.config.fields import MAX_STRING_CHARACTERS, sum_biases
from serve_app.generation.catalog import ModelText
from serve_app.generation.request import Request
from serve_app.generation.tokenizing import Codec
from serve_app.generation.workers import charge, checked, one_at_a_time

_NEUTRAL = Settings()
_ID = re.compile(r"-?[0-9]{1,30}")  # an object's keys are all strings
_FREE_COMPILE_S = 0.02  # more than an ordinary schema takes


def with_preset(values: Mapping[str, Any], text: ModelText) -> Settings:
    """Fill in what `values` leave open from their preset."""
    preset = preset_values(values.get("preset", _NEUTRAL.preset), text.generation_defaults)
    return Settings(**{**preset, **values})


def resolve_settings(request: Request, text: ModelText) -> Settings:
    """A request's value beats the model's configured default, which beats the preset."""
    asked = dict(request.settings)
    if "logit_bias" in asked:
        asked["logit_bias"] = sum_biases(_biases_by_id(asked["logit_bias"], text.codec))
    settings = with_preset(request.target.model.config.defaults | asked, text)
    text.codec.check_ids((token for token, _ in settings.logit_bias), "logit_bias")
    text.codec.check_ids(settings.stop_token_ids, "stop_token_ids")
    if settings.grammar:
        check_grammar(settings.grammar, request.spelling("grammar"))
    return settings


def check_grammar(grammar: Grammar, param: str) -> None:
    """Compiles it in one of a few processes, of which a tenant may use one, and for whose time it pays."""
    with one_at_a_time():
        began = cpu_seconds()
        try:
            validate_grammar(grammar)
        except InvalidRequest as error:
            raise InvalidRequest(error.message, param, error.code) from None
        finally:
            charge(max(0.0, cpu_seconds() - began - _FREE_COMPILE_S))


def unused_settings(request: Request, settings: Settings) -> list[str]:
    """The settings that have no effect, as the sender spelled them."""
    # Settings that only tune a feature, and whether that feature is on.
    features = {
        ("dynatemp_exponent",): settings.dynatemp_range,
        ("xtc_threshold",): settings.xtc_probability,
        ("dry_base", "dry_allowed_length"): settings.dry_multiplier,
        ("dry_penalty_last_n", "dry_sequence_breakers"): settings.dry_multiplier,
        ("mirostat_tau", "mirostat_eta"): settings.mirostat,
        ("samplers",): not settings.mirostat,
        ("post_sampling_probs",): settings.top_logprobs is not None,
        ("n_discard", "max_shifts"): settings.context_shift,
        ("n_keep",): settings.context_shift or settings.truncation == "auto",
        ("grp_attn_w",): settings.grp_attn_n > 1,
    }
    sent = [name for names, on in features.items() if not on for name in names if name in request.spellings]
    # Sending the neutral value asks for nothing, so it is not worth a report.
    unused = [name for name in sent if getattr(settings, name) != getattr(_NEUTRAL, name)]
    return [request.spelling(name) for name in (*ineffective_settings(settings), *unused)]


def _biases_by_id(biases: list[Any] | dict[str, Any], codec: Codec) -> Iterable[Any]:
    """llama.cpp also takes text in place of an id, and biases each of its tokens."""
    if len(biases) > (size := codec.vocabulary.size):
        raise InvalidRequest(f"`logit_bias` has more entries than the {size} tokens there are.", "logit_bias")
    pairs: Iterable[Any] = biases
    if isinstance(biases, dict):
        pairs = ([int(key) if _ID.fullmatch(key) else key, bias] for key, bias in biases.items())
    return (each for pair in checked(pairs) for each in _pairs_by_id(pair, codec))


def _pairs_by_id(pair: Any, codec: Codec) -> list[Any]:
    match pair:
        case [str() as text, bias] if len(text) <= MAX_STRING_CHARACTERS:
            return [(token, bias) for token in codec.encode(text)]
    return [pair]
