"""Chat templates, published and invented, each with a small tokenizer that has its control tokens."""

import functools
import json
import re
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import TokenizersBackend

from model_runtime.models.tokenizer import _complete
from model_runtime.sampling.grammar_worker import _translate
from model_runtime.settings import Grammar
from model_runtime.text.vocabulary import Vocabulary
from serve_app.dialects.openai.conversation import ConversationFields
from serve_app.generation.chat.conversation import start_conversation
from serve_app.generation.chat.grammar import shape_reply
from serve_app.generation.chat.reply import ReplyParser
from serve_app.generation.chat.template import ChatTemplate
from serve_app.generation.chat.thinking import thinking_after
from serve_app.generation.tokenizing import Codec
from tests.resources import shared

TAGGED, JSON = "<tool_call> with tagged arguments", "<tool_call> with JSON arguments"
TAUGHT = f"{JSON}, which the system prompt explains"
MISTRAL, DEEPSEEK = "[TOOL_CALLS] with JSON arguments", "<｜tool▁calls▁begin｜> with JSON arguments"

# A short name -> the file in ../shared/data/templates, and its format.
PUBLISHED = {
    "glm": ("GLM-4.6", TAGGED),
    "smollm3": ("HuggingFaceTB-SmolLM3-3B", TAUGHT),
    "mistral-small": ("Mistral-Small-3.2-24B-Instruct-2506", MISTRAL),
    "hermes": ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", JSON),
    "qwen2.5": ("Qwen-Qwen2.5-7B-Instruct", JSON),
    "qwen3": ("Qwen-Qwen3-0.6B", JSON),
    "qwen3.5": ("Qwen3.5-4B", TAGGED),
    "r1": ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", DEEPSEEK),
    "deepseek": ("deepseek-ai-DeepSeek-V3.1", DEEPSEEK),
    "gemma2": ("google-gemma-2-2b-it", TAUGHT),
    "gemma4": ("google-gemma-4-31B-it", '<|tool_call> with <|"|>-quoted arguments'),
    "granite": ("ibm-granite-granite-3.3-2B-Instruct", "<|tool_call|> with JSON arguments"),
    "llama": ("meta-llama-Llama-3.1-8B-Instruct", "bare JSON"),
    "phi": ("microsoft-Phi-3.5-mini-instruct", TAUGHT),
    "ministral": ("mistralai-Ministral-3-14B-Reasoning-2512", MISTRAL),
    "nemo": ("mistralai-Mistral-Nemo-Instruct-2407", MISTRAL),
    "gpt-oss": ("openai-gpt-oss-120b", "Harmony channels"),
}


def invent(call, before="", between="", after="", thought=("<think>", "</think>")):
    """A template that writes `call` for each call `f`."""
    return (
        "{% if tools %}<|who|>tools\n{{ tools | tojson }}<|over|>{% endif %}"
        "{% for m in messages %}<|who|>{{ m.role }}\n{{ '' }}"
        f"{{% if m.reasoning %}}{thought[0]}{{{{ m.reasoning }}}}{thought[1]}{{% endif %}}"
        "{{ m.content }}{% if m.tool_calls %}"
        + before
        + "{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{call}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}"
        "<|over|>{% endfor %}{% if add_generation_prompt %}<|who|>assistant\n{{ '' }}{% endif %}"
    )


EACH = "{% for k, v in f.arguments | items %}"
RAW = "{{ v if v is string else v | tojson }}"
INVENTED = {
    "attributes": (
        invent(
            '<use name="{{ f.name }}">' + EACH + '<set key="{{ k }}">' + RAW + "</set>{% endfor %}</use>",
            before="<actions>",
            after="</actions>",
            thought=("<ponder>", "</ponder>"),
        ),
        "<actions> with tagged arguments",
    ),
    "typed": (
        invent(
            "<|do|>{{ f.name }}:"
            + EACH
            + "<|key|>{{ k }}{{ '<|text|>' if v is string else '<|json|>' }}"
            + RAW
            + "<|ok|>{% endfor %}<|done|>"
        ),
        "<|do|> with tagged arguments",
    ),
    "python": (
        invent(
            "{{ f.name }}(" + EACH + "{{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}{% endfor %})",
            *("<|run|>[", ", ", "]<|ran|>"),
        ),
        "<|run|> with tagged arguments",
    ),
    "numbered": (
        invent(
            '{"n": "{{ loop.index0 }}", "tool": "{{ f.name }}", "input": {{ f.arguments | tojson }}}',
            *("<|act|>[", ",\n", "]"),
        ),
        "<|act|> with JSON arguments",
    ),
    "prose": (
        invent("@@CALL {{ f.name }} WITH {{ f.arguments | tojson }};", thought=("((hmm", "hmm))")),
        "@@CALL with JSON arguments",
    ),
    "text-arguments": (
        invent("{{ '<|do|>' + f.name + '<|with|>' + f.arguments + '<|done|>' }}"),
        "<|do|> with JSON arguments",
    ),
    "name-twice": (invent("<|do|>{{ f.name }}: {{ f.arguments | tojson }}</{{ f.name }}>"), TAUGHT),
    "lossy": (invent("<|do|>{{ f.name }}{{ f.arguments | list | join(' ') }}"), TAUGHT),
}
FORMATS = {name: entry[1] for name, entry in (PUBLISHED | INVENTED).items()}

_CONTROLS = re.compile(
    r"<[|｜][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_key|arg_value|\w+_of_turn)>"
)
_TURN_ENDS = ("<|over|>", "<｜end▁of▁sentence｜>")


def source_of(name):
    if name in INVENTED:
        return INVENTED[name][0]
    return shared(f"data/templates/{PUBLISHED[name][0]}.jinja").read_text()


def byte_tokenizer(source, *, markers_are_tokens=True, adds_bos=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    found = {*_CONTROLS.findall(source), "<|constrain|>"}
    if not markers_are_tokens:
        found = {
            text for text in found if re.search(r"_end|eo[tm]|over|turn|\|call\||\|tool_resp|sentence", text)
        }
    eos = next((text for text in _TURN_ENDS if text in source), "</s>")
    texts = sorted(found | {"<s>", eos})
    backend.add_tokens([AddedToken(text, special="think" not in text, normalized=False) for text in texts])
    if adds_bos:
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    return TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=source)


@dataclass
class Expectation:
    """What the server expects of the reply to one request."""

    model: "Model"
    prompt: str
    shape: object
    grammar: Grammar | None

    def matcher(self):
        matcher = LLMatcher(self.model.guidance, _translate("lark", self.grammar.source), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, text):
        matcher = self.matcher()
        return matcher.consume_tokens(self.model.codec.encode(text)) and matcher.is_accepting()

    def parse(self, *texts):
        """The reasoning, the content and the calls."""
        parts, calls = {"reasoning_content": "", "content": ""}, []
        for kind, piece in pieces(self.shape, texts)[0]:
            if kind == "call":
                calls.append(piece)
            elif kind == "arguments":
                calls[-1] = (calls[-1], json.loads(piece))
            else:
                parts[kind] += piece
        return *parts.values(), calls


def pieces(shape, texts):
    parser, joined = ReplyParser(shape), []
    for number, text in enumerate(texts, 1):
        for kind, piece in parser.feed(text, ended=number == len(texts)):
            if joined and joined[-1][0] == kind != "call":
                piece = joined.pop()[1] + piece
            joined.append((kind, piece))
    return joined, parser.ends_with_call


class Model:
    def __init__(self, source, **options):
        self.pretrained = byte_tokenizer(source, **options)
        self.codec = Codec(Vocabulary(_complete(self.pretrained, [], len(self.pretrained), {})))
        self.template = ChatTemplate(self.codec, None)
        self.eos_ids = sorted(self.codec.vocabulary.eos_ids)
        self.guidance = LLTokenizer(self.codec.backend.to_str(), eos_token=self.eos_ids)

    def conversation(self, messages, grammar=None, **fields):
        chat = ConversationFields.model_validate({"messages": messages, **fields}).to_chat()
        return start_conversation(chat, self.template, grammar)

    def render(self, messages, **fields):
        conversation = self.conversation(messages, **fields)
        return self.template.controls.restore(conversation.render(conversation.messages))

    def expect(self, schema=None, **fields):
        own = schema and Grammar("json_schema", json.dumps(schema))
        conversation = self.conversation([{"role": "user", "content": "Go."}], own, **fields)
        prompt = conversation.render(conversation.messages)
        thinking = thinking_after(prompt, self.template.thought)
        return Expectation(self, prompt, *shape_reply(conversation, thinking, own, "grammar"))


@functools.cache
def model(name, **options):
    return Model(source_of(name), **options)
