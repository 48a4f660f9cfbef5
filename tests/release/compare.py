"""Reduce JSON to what a pin holds, and compare it in a way that allows additions."""

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "list", dict: "object"}


def walk(value, path=""):
    """Yield (path, value) for a value and all within it. The items of a list share the path `list[]`."""
    yield path, value
    if isinstance(value, list):
        for item in value:
            yield from walk(item, f"{path}[]")
    elif isinstance(value, dict):
        keyed_by_token = path.endswith("logprobs.top_logprobs[]")
        for key, item in value.items():
            yield from walk(item, f"{path}.{'*' if keyed_by_token else key}".removeprefix("."))


def field_types(value):
    """Each field's JSON type, such as {"choices[].index": "integer", "param": "null|string"}."""
    found = {}
    for path, item in walk(value):
        found.setdefault(path, set()).add(_TYPES.get(type(item), "null"))
    return {path: "|".join(sorted(types)) for path, types in found.items()}


def differences(pinned, actual, path=""):
    """One line for each pinned value that `actual` lacks or has changed. Further keys are allowed."""
    if isinstance(pinned, dict) and isinstance(actual, dict):
        lines = []
        for key, value in pinned.items():
            here = f"{path}/{key}"
            lines += differences(value, actual[key], here) if key in actual else [f"{here} is gone"]
        return lines
    if isinstance(pinned, list) and isinstance(actual, list) and len(pinned) == len(actual):
        pairs = enumerate(zip(pinned, actual, strict=True))
        return [line for index, pair in pairs for line in differences(*pair, f"{path}/{index}")]
    same = pinned == actual and isinstance(pinned, bool) == isinstance(actual, bool)
    return [] if same else [f"{path} was {pinned!r} and is now {actual!r}"]
