"""The status page: static files that need no key, and call the API with the viewer's."""

from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

# Named here because `mimetypes` follows the host's own tables, and a browser refuses a mistyped module.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

_HEADERS = {
    # The page holds a key and shows what a model wrote. Under Trusted Types no string can become markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes() -> list[Route]:
    """One route for each file, so no path of a request reaches the file system."""
    return [
        _file_route(
            "/" if file.name == "index.html" else f"/static/{file.name}", file.read_bytes(), media_type
        )
        for file in (files(__name__) / "static").iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    ]


def _file_route(path: str, content: bytes, media_type: str) -> Route:
    async def send_file(request: Request) -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)

    return Route(path, send_file, include_in_schema=False)
