"""A process that translates grammars for llguidance and tries them out, one for each line of JSON it reads.

llguidance cannot be interrupted, and a few kilobytes of rules can keep it busy for minutes or overflow its
stack. In a process of its own, such a compilation can be killed without harming the server.
"""

import json
import re
import resource
import signal
import sys
import time

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from model_runtime.sampling.gbnf import gbnf_to_lark

# Between two JSON tokens. Given the choice, a model may write whitespace until its cap.
JSON_WHITESPACE = r" |\n[ \t]{0,32}"

_SCHEMA_OPTIONS = ("lenient", "coerce_one_of")
# Lark's strings, comments and regular expressions, in which "%json" means nothing, or else that keyword
_LARK_PIECE = re.compile(r'"(?:\\.|[^"\\\n])*"?|(?://|#).*|/(?:\\.|[^/\\])*/?|(%json\s*)')


def main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # ends the process, even within native code
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin:
        kind, source, limit_s = json.loads(line)
        began = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, limit_s)
        try:
            text = _translate(kind, source)
            limits = LLParserLimits(verbose_errors=False)
            failed, messages = LLMatcher.validate_grammar_with_warnings(text, limits=limits)
            answer = {"error": messages[0]} if failed else {"grammar": text}
        except Exception as error:
            answer = {"error": str(error)}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([answer, time.process_time() - began]), flush=True)


def _translate(kind: str, source: str) -> str:
    if kind == "json_schema":
        return LLMatcher.grammar_from_json_schema(_bound_whitespace(json.loads(source)))
    if kind == "regex":  # \d and \w are ASCII, as in a schema's patterns
        return LLMatcher.grammar_from_lark(f"start: /{regex_to_lark(source, 'dw')}/")
    return LLMatcher.grammar_from_lark(gbnf_to_lark(source) if kind == "gbnf" else _bound_schemas(source))


def _bound_whitespace(schema: object) -> str:
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError("a schema must be an object")
    # The other options are patterns for separators, which could bring unbounded whitespace back.
    given = schema.get("x-guidance")
    options = {key: given[key] for key in _SCHEMA_OPTIONS if isinstance(given, dict) and key in given}
    return json.dumps(schema | {"x-guidance": options | {"whitespace_pattern": JSON_WHITESPACE}})


def _bound_schemas(lark: str) -> str:
    pieces, copied, position = [], 0, 0
    while piece := _LARK_PIECE.search(lark, position):
        position = piece.end()
        if piece[1]:
            schema, position = json.JSONDecoder().raw_decode(lark, position)
            pieces += [lark[copied : piece.end()], _bound_whitespace(schema)]
            copied = position
    return "".join([*pieces, lark[copied:]])


if __name__ == "__main__":
    main()
