"""A limit on the work of a chat template.

Published templates look through all the messages for each message, which takes minutes for the longest
conversation that we accept. A thread cannot be stopped, so the template is made to count its own iterations.
It also checks the time, since one iteration may copy all the text so far.
"""

import re

MAX_ITERATIONS = 2_000_000
RENDER_LIMIT_S = 10

_ITERATIONS_PER_CHECK = 32
_NOW = "(strftime_now('%s') | int)"  # in seconds; the only clock that transformers gives a template
_END_OF_BODY = re.compile(r"(\{%[-+]?\s*)(?=(?:endfor|endmacro|continue)\s*[-+]?%\})")


def with_loop_limit(source: str) -> str:
    """A template that writes the same, but raises once its loops and macros have run too long."""
    count = (
        "set slotwise_loops.count = slotwise_loops.count + 1 %}"
        f"{{% if slotwise_loops.count % {_ITERATIONS_PER_CHECK} == 0 %}}"
        + _refusal(f"slotwise_loops.count > {MAX_ITERATIONS}", f"{MAX_ITERATIONS:,} iterations of its loops")
        + _refusal(f"{_NOW} - slotwise_loops.start > {RENDER_LIMIT_S}", f"{RENDER_LIMIT_S} s to render")
        + "{% endif %}"
    )
    start = f"{{% set slotwise_loops = namespace(count=0, start={_NOW}) %}}\n"
    # Each new tag begins where an old one did, so whitespace is stripped as before.
    return start + _END_OF_BODY.sub(rf"\1{count}{{% ", source)


def _refusal(condition: str, limit: str) -> str:
    message = f"they take over {limit}. Send fewer messages or calls."
    return f"{{% if {condition} %}}{{{{ raise_exception('{message}') }}}}{{% endif %}}"
