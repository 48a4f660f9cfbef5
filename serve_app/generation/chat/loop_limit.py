"""A limit on the work of a chat template.

Published templates look through all the messages for each message, which takes minutes for the longest
conversation that we accept. A thread cannot be stopped, so the template is made to count its own iterations.
"""

import re

MAX_ITERATIONS = 2_000_000

_END_OF_BODY = re.compile(r"(\{%[-+]?\s*)(?=(?:endfor|endmacro|continue)\s*[-+]?%\})")


def with_loop_limit(source: str) -> str:
    """A template that writes the same, but raises once its loops and macros have run too often."""
    message = f"they take over {MAX_ITERATIONS:,} iterations of its loops. Send fewer messages or calls."
    count = (
        "set slotwise_loops.count = slotwise_loops.count + 1 %}"
        f"{{% if slotwise_loops.count > {MAX_ITERATIONS} %}}"
        f"{{{{ raise_exception('{message}') }}}}{{% endif %}}"
    )
    # Each new tag begins where an old one did, so whitespace is stripped as before.
    return "{% set slotwise_loops = namespace(count=0) %}\n" + _END_OF_BODY.sub(rf"\1{count}{{% ", source)
