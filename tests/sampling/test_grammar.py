"""Constrained output, with a real tokenizer and random logits in place of a model."""

import json
import os
import random
import re
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from model_runtime.errors import InvalidRequest
from model_runtime.models.checkpoint import resolve
from model_runtime.models.tokenizer import load_tokenizer
from model_runtime.request import Resume
from model_runtime.sampling import grammar as grammars
from model_runtime.sampling.grammar import validate_grammar
from model_runtime.sampling.self_check.backends import sample_function
from model_runtime.sampling.state import SamplerFactory
from model_runtime.settings import Grammar
from model_runtime.text.vocabulary import Vocabulary
from slotwise_kernels.sampling import NO_TOKEN_LEFT, Drawn
from tests.resources import SMOL
from tests.sampling.support import request


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=1, le=9)]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    name: Annotated[str, pydantic.Field(max_length=12)]


class Home(pydantic.BaseModel, extra="forbid"):
    pets: Annotated[
        list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]], pydantic.Field(max_length=3)
    ]
    garden: bool


SCHEMA = json.dumps(Home.model_json_schema())
SUMS = 'root ::= term ("+" term){0,3}\nterm ::= number | "(" root ")"  # recursive\nnumber ::= [1-9] [0-9]?'
CALL = f'start: text call\ntext[lazy]: /[a-c]{{0,9}}!/\ncall: <[1]> %json {SCHEMA} "%json {{" // %json {{\n'
GRAMMARS = [
    Grammar("json_schema", SCHEMA),
    Grammar("regex", r"(\d{3}-[a-zé]{2,20} ){1,4}"),
    Grammar("gbnf", SUMS),
    Grammar("lark", CALL),
]


class Writer:
    def __init__(self):
        self.vocabulary = Vocabulary(load_tokenizer(resolve(SMOL)))
        self.factory = SamplerFactory(self.vocabulary)
        self.sample = sample_function("cpu", self.vocabulary.size)
        self.logits = np.random.default_rng(0).normal(size=(1, self.vocabulary.size)).astype(np.float32)

    def prepare(self, grammar, **fields):
        return self.factory.prepare(request(grammar=grammar, **fields))

    def write(self, sampler, draft=lambda output: ()):
        """The tokens up to the end of text, verifying drafts as the engine does."""
        output = []
        while not self.vocabulary.eos_ids & set(output[-1:]):
            assert len(output) < 500
            drafts = draft(output)
            draws = sampler.draws(drafts)
            results = self.sample(np.broadcast_to(self.logits, (len(draws), self.vocabulary.size)), draws)
            for drawn, drafted in zip(results, [*drafts, None], strict=False):
                if drawn.error:
                    raise RuntimeError(drawn.error)
                sampler.accept(drawn)
                output.append(drawn.token)
                if drawn.token != drafted:
                    break
        return output

    def text(self, grammar, **fields):
        tokens = self.write(self.prepare(grammar, **fields).choice(0))
        return b"".join(self.vocabulary.token_bytes[token] for token in tokens[:-1]).decode()

    def accepts(self, grammar, text):
        tokens = self.vocabulary.encode(text)
        draws = self.prepare(grammar).choice(0).draws(tokens)
        eos = min(self.vocabulary.eos_ids)
        return len(draws) > len(tokens) and bool(draws[-1].mask[eos // 8] >> eos % 8 & 1)


@pytest.fixture(scope="module")
def writer():
    return Writer()


@pytest.mark.parametrize("seed", range(5))
def test_random_output_follows_each_kind_of_grammar(writer, seed):
    schema, regex, sums, call = (writer.text(grammar, seed=seed) for grammar in GRAMMARS)
    jsonschema.validate(json.loads(schema), json.loads(SCHEMA))
    assert re.fullmatch(GRAMMARS[1].source, regex, re.ASCII)
    assert re.fullmatch(r"[\d+()]+", sums) and compile(sums, "sums", "eval")
    Home.model_validate_json(re.fullmatch(r"[a-c]*!<\|im_start\|>(.*)%json \{", call, re.DOTALL)[1])


@pytest.mark.parametrize("grammar", GRAMMARS, ids=lambda grammar: grammar.kind)
def test_drafts_and_resuming_leave_the_output_as_it_is(writer, grammar):
    rng = random.Random(0)
    for seed in range(4):
        shared = writer.prepare(grammar, seed=seed, repeat_penalty=1.2)
        expected, other = writer.write(shared.choice(0)), writer.write(shared.choice(1))

        def draft(output, expected=expected, other=other):
            """Right for a while; then often allowed but wrong, and sometimes forbidden."""
            right = expected[len(output) :][: rng.randrange(5)]
            allowed = shared.choice(0, Resume(0, tuple(output + right))).draws()[0].mask  # noqa: B023
            wrong = np.flatnonzero(np.unpackbits(np.frombuffer(allowed, np.uint8), bitorder="little"))
            return [*right, int(rng.choice(wrong.tolist() or [5])), *rng.sample(other, 2)]

        assert writer.write(shared.choice(0), draft) == expected
        for cut in range(1, len(expected), 5):
            assert writer.write(shared.choice(0, Resume(0, tuple(expected[:cut])))) == expected[cut:]


def test_a_grammar_that_cannot_roll_back_takes_no_drafts(writer):
    sampler = writer.prepare(Grammar("lark", 'start: word "."\nword[max_tokens=3]: /[a-z]+/')).choice(0)
    assert len(sampler.draws(writer.vocabulary.encode("a"))) == 1


UNBOUNDED = json.dumps(
    json.loads(SCHEMA) | {"x-guidance": {"whitespace_pattern": " +", "key_separator": " *:"}}
)


@pytest.mark.parametrize(
    "grammar", [Grammar("json_schema", UNBOUNDED), Grammar("lark", f"start: home\nhome: %json{UNBOUNDED}")]
)
def test_a_model_that_wants_only_whitespace_still_finishes(writer, grammar):
    blanks = [token for token, text in enumerate(writer.vocabulary.token_bytes) if text.isspace()]
    text = writer.text(grammar, logit_bias=tuple((token, 50.0) for token in blanks))
    Home.model_validate_json(text)
    assert 0 < max(map(len, re.findall(r"\s+", text))) <= 33


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('root ::= word "a"\nword ::= [a-z]+', "banana", "band"),  # greedy lexing would never end the word
        (r'root ::= "caf\u00e9" [\u0041-\u005A] "\\u0041"', "caféB\\u0041", "cafeB\\u0041"),
        ('root ::= "a" . "b"', "a\nb", "ab"),
        ('root ::= start Start\nstart ::= "x"\nStart ::= "y" |', "x", "y"),
        ('root ::= "[" ws (root ws)* "]"\nws ::= [ ]*', "[ [] [[]]]", "[[]"),
    ],
)
def test_gbnf_means_what_it_does_in_llama_cpp(writer, source, good, bad):
    assert writer.accepts(Grammar("gbnf", source), good)
    assert not writer.accepts(Grammar("gbnf", source), bad)


def test_a_schema_may_ask_for_leniency(writer):
    schema = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
    assert writer.accepts(Grammar("json_schema", json.dumps(schema)), "[1, 1]")


@pytest.mark.parametrize(
    ("kind", "source", "field", "cause"),
    [
        ("json_schema", "{", "json_schema", "Expecting"),
        ("json_schema", "[]", "json_schema", "must be an object"),
        ("json_schema", '{"type": "text"}', "json_schema", "text"),
        ("json_schema", '{"type": "array", "uniqueItems": true}', "json_schema", "uniqueItems"),
        ("json_schema", '{"type": "integer", "minimum": 2, "maximum": 1}', "json_schema", "atisfiable"),
        ("json_schema", '{"$ref": "other.json"}', "json_schema", "other.json"),
        ("regex", "(a", "regex", "unclosed group"),
        ("regex", "\ud800", "regex", "surrogate"),
        ("regex", "a" * 300_000, "regex", "256 KiB"),
        ("gbnf", 'root ::= "a', "grammar", "end of input"),
        ("gbnf", "root ::= missing", "grammar", "missing"),
        ("gbnf", 'start ::= "a"', "grammar", "root"),
        ("gbnf", "root ::= " + "(" * 5000, "grammar", "recursion"),
        ("lark", "start: %json {", "grammar", "Expecting"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_grammar_that_does_not_compile_is_refused_with_the_cause(writer, kind, source, field, cause):
    for check in (validate_grammar, writer.prepare):
        with pytest.raises(InvalidRequest, match=cause) as refusal:
            check(Grammar(kind, source))
        assert refusal.value.param == field


def test_a_token_outside_the_vocabulary_is_refused(writer):
    with pytest.raises(InvalidRequest, match="does not compile"):
        writer.prepare(Grammar("lark", "start: <[99999]>"))


def test_a_compilation_that_would_take_minutes_is_ended_and_harms_no_other(monkeypatch):
    rules = "".join(f'r{index} ::= r{index + 1} "a"?\n' for index in range(3000))
    with monkeypatch.context() as patch, pytest.raises(InvalidRequest, match=r"more than 0\.5 s"):
        patch.setattr(grammars, "COMPILE_LIMIT_S", 0.5)
        validate_grammar(Grammar("gbnf", f'root ::= r0\n{rules}r3000 ::= "b"'))
    validate_grammar(GRAMMARS[0])


def test_a_schema_that_overflows_the_compilers_stack_is_refused(writer):
    links = {f"{index}": {"$ref": f"#/$defs/{index + 1}"} for index in range(7000)} | {"7000": {"const": 1}}
    with pytest.raises(InvalidRequest, match="ended the compiler"):
        writer.prepare(Grammar("json_schema", json.dumps({"$defs": links, "$ref": "#/$defs/0"})))
    assert writer.accepts(GRAMMARS[2], "1+(2+3)")


def test_a_worker_that_has_died_is_replaced():
    validate_grammar(GRAMMARS[0])
    for worker in grammars._idle_workers[os.getpriority(os.PRIO_PROCESS, 0)]:
        worker.kill()
        worker.wait()
    validate_grammar(GRAMMARS[0])


def test_masks_that_leave_no_token_are_an_error(writer):
    with pytest.raises(RuntimeError, match=NO_TOKEN_LEFT):
        writer.text(Grammar("regex", "yes"), ignore_eos=True)


def test_a_matcher_that_has_failed_does_not_end_the_text_as_if_complete(writer):
    sampler = writer.prepare(Grammar("regex", "[a-z]+")).choice(0)
    sampler.accept(Drawn(writer.vocabulary.encode("7")[0]))
    with pytest.raises(RuntimeError, match="the grammar cannot be followed further"):
        writer.write(sampler)
