"""Every generation setting, declared once.

Request fields on all routes, server flags, config keys and the OpenAPI document derive from `Settings`,
so a new setting reaches all of them or none.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

Preset = Literal["neutral", "llama.cpp", "model"]


@dataclass(frozen=True, slots=True)
class Declaration:
    """What parsers need to know of a setting besides its type and default."""

    meaning: str
    aliases: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # llama-server's spellings, besides --the-name
    minimum: float | None = None
    maximum: float | None = None


@dataclass(frozen=True, slots=True)
class Grammar:
    """A constraint on the output. A schema is held as JSON text."""

    kind: Literal["json_schema", "regex", "gbnf", "lark"]
    source: str


def _setting(
    default: Any, meaning: str, *names: str, low: float | None = None, high: float | None = None
) -> Any:
    aliases = tuple(name for name in names if not name.startswith("-"))
    flags = tuple(name for name in names if name.startswith("-"))
    return field(default=default, metadata={"declaration": Declaration(meaning, aliases, flags, low, high)})


NEUTRAL_ORDER = (
    "penalties", "dry", "top_n_sigma", "temperature", "top_k", "tfs_z", "typ_p", "top_p", "min_p", "xtc",
)  # fmt: skip


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The defaults are those of the `neutral` preset. None means that the setting is unset."""

    # The sampler's chain
    preset: Preset = _setting("neutral", "The order and defaults that other settings start from.")
    samplers: tuple[str, ...] = _setting(NEUTRAL_ORDER, "Sampler stages, in order.", "--sampling-seq")
    seed: int | None = _setting(None, "Fixes the answer; -1 picks one.", "random_seed", "-s")
    temperature: float = _setting(1.0, "Divides the logits; 0 or less is greedy.", "temp", "--temp")
    dynatemp_range: float = _setting(0.0, "How far entropy moves the temperature.", low=0)
    dynatemp_exponent: float = _setting(1.0, "Exponent of that entropy.", "--dynatemp-exp", low=0)
    top_k: int = _setting(0, "Keeps the k likeliest tokens; 0 or less is off.")
    top_p: float = _setting(1.0, "Keeps the fewest likeliest tokens with this mass.", low=0, high=1)
    min_p: float = _setting(0.0, "Keeps tokens this likely relative to the likeliest.", low=0, high=1)
    typical_p: float = _setting(1.0, "Locally typical sampling.", "typ_p", "--typical", low=0, high=1)
    tfs_z: float = _setting(1.0, "Tail-free sampling.", "--tfs", low=0, high=1)
    top_n_sigma: float = _setting(0.0, "Keeps logits within n deviations of the largest.", "--top-nsigma")
    xtc_probability: float = _setting(0.0, "Chance of excluding the top choices.", low=0, high=1)
    xtc_threshold: float = _setting(0.1, "Probability from which a token is a top choice.", low=0, high=1)
    min_keep: int = _setting(0, "Floor on the candidates that a filter leaves.", low=0)
    repeat_penalty: float = _setting(1.0, "Scales logits of seen tokens.", "repetition_penalty", low=1e-6)
    frequency_penalty: float = _setting(0.0, "Subtracted once for each time a token was seen.")
    presence_penalty: float = _setting(0.0, "Subtracted from each token that was seen.")
    repeat_last_n: int | None = _setting(None, "Tokens that penalties see; -1 is the window.", low=-1)
    dry_multiplier: float = _setting(0.0, "Strength of the penalty on repeated sequences.", low=0)
    dry_base: float = _setting(1.75, "Its growth with each further token.", low=1)
    dry_allowed_length: int = _setting(2, "Length from which a repeat is penalised.", low=0)
    dry_penalty_last_n: int = _setting(-1, "Tokens that DRY sees; -1 is the window.", low=-1)
    dry_sequence_breakers: tuple[str, ...] = _setting(
        ("\n", ":", '"', "*"), "Text that ends a sequence for DRY.", "--dry-sequence-breaker"
    )
    mirostat: int = _setting(0, "Mirostat version, in place of the chain; 0 is off.", low=0, high=2)
    mirostat_tau: float = _setting(5.0, "Target surprise in bits.", "--mirostat-ent", low=0)
    mirostat_eta: float = _setting(0.1, "Learning rate.", "--mirostat-lr", low=0)

    # Masks and biases
    logit_bias: tuple[tuple[int, float], ...] = _setting((), "Added to logits; false or -100 bans.")
    bad_words: tuple[str, ...] = _setting((), "Text that is never generated.")
    ignore_eos: bool = _setting(False, "Bans the end-of-text tokens.")
    min_tokens: int = _setting(
        0, "Bans them until this many tokens are out.", "min_length", "min_new_tokens", low=0
    )
    grammar: Grammar | None = _setting(None, "A GBNF grammar that the output must follow.")

    # The output
    max_tokens: int | None = _setting(
        None,
        "Cap on output tokens; -1 is the server's default.",
        "max_completion_tokens",
        "n_predict",
        "max_output_tokens",
        "max_new_tokens",
        low=-1,
    )
    thinking_budget: int | None = _setting(
        None,
        "Tokens after which a thought is closed; -1 is no cap.",
        "thinking_token_budget",
        "--reasoning-budget",
        low=-1,
    )
    stop: tuple[str, ...] = _setting(
        (), "Text that ends the output, and is left out of it.", "stop_words", "stop_sequences"
    )
    stop_token_ids: tuple[int, ...] = _setting((), "Tokens that do the same, once `min_tokens` are out.")
    include_stop_str_in_output: bool = _setting(False, "Keep the text that ended the output.", "no_stop_trim")
    n: int = _setting(1, "Choices for each prompt.", "n_cmpl", low=1, high=256)
    top_logprobs: int | None = _setting(
        None, "Report log probabilities, with this many alternatives.", "n_probs", low=0, high=20
    )
    post_sampling_probs: bool = _setting(False, "Report the final distribution, not the model's.")
    return_tokens: bool = _setting(False, "Report the output's token ids.")

    # The context
    n_ctx: int | None = _setting(None, "A smaller window for this request.", low=8)
    context_shift: bool = _setting(True, "Drop old tokens at the window's end, or else stop there.")
    n_keep: int | None = _setting(
        None, "Leading tokens that a shift keeps; -1 is the prompt.", "--keep", low=-1
    )
    n_discard: int = _setting(0, "Tokens that a shift drops; 0 is an eighth of the rest.", low=0)
    max_shifts: int | None = _setting(None, "Ends the request at this many shifts.", low=0)
    loop_guard: bool | None = _setting(None, "Ends output that has become a cycle; on unless ignore_eos.")
    truncation: Literal["disabled", "auto", "shift"] = _setting(
        "disabled", "What to do with an over-long prompt."
    )
    grp_attn_n: int = _setting(1, "Self-Extend's group size.", "-gan", low=1)
    grp_attn_w: int = _setting(512, "Self-Extend's neighbour window.", "-gaw", low=1)
    cache_prompt: bool = _setting(True, "Reuse cached blocks of the prompt.")
    cache_salt: str = _setting("", "Narrows the prompt cache within the tenant.")


DECLARATIONS: dict[str, Declaration] = {item.name: item.metadata["declaration"] for item in fields(Settings)}
