"""The paths of Triton's routes, and the shape of their errors."""

from starlette.convertors import PathConvertor, register_url_convertor
from typing_extensions import TypedDict

from serve_app.http.errors import ErrorShape
from serve_app.http.routing import Routes


class _ModelName(PathConvertor):
    """A Hub id holds a slash. What Triton puts after a name is no part of one."""

    regex = ".+" + "".join(
        f"(?<!/{end})" for end in ("generate", "generate_stream", "infer", "stats", "setting")
    )


register_url_convertor("model", _ModelName())

MODEL = "/v2/models/{name:path}"
LAST_MODEL = "/v2/models/{name:model}"  # for a path that ends with the name


class TritonError(TypedDict):
    error: str


TRITON_ERRORS = ErrorShape(TritonError, lambda error, _: {"error": str(error)})


def also_with_version(routes: Routes, action: str) -> None:
    """Every model has one version, which is 1."""
    routes.also_at(f"{MODEL}/versions/1{action}", errors=TRITON_ERRORS)


def has_triton_errors(path: str) -> bool:
    """For a path that no route answers. tritonclient cannot read an error of any other shape."""
    return path.startswith("/v2/") and not path.endswith(("/generate", "/generate_stream", "/rerank"))
