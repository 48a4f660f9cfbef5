"""Fetches pictures, from the hosts that the operator allows and from no other."""

import asyncio
from collections.abc import Sequence
from functools import cache
from ssl import SSLContext

import httpx

from model_runtime.errors import InvalidRequest
from serve_app.config.validation import show

FETCH_TIMEOUT_S = 15.0  # for all pictures of a request
MAX_REDIRECTS = 3
_DEFAULT_PORTS = {"http": 80, "https": 443}


class _Refused(Exception):
    """Its message is the end of a sentence about the picture."""


def is_allowed(url: httpx.URL, hosts: Sequence[str]) -> bool:
    """A host is NAME or *.NAME. It stands for its scheme's usual port, unless it ends in :PORT."""
    if url.scheme not in _DEFAULT_PORTS or url.userinfo:
        return False
    own = url.netloc.decode().lower()  # httpx leaves out the usual port
    spellings = (own, f"{own}:{_DEFAULT_PORTS[url.scheme]}") if url.port is None else (own,)
    return any(
        spelling.endswith(host[1:]) if host.startswith("*.") else spelling == host
        for host in map(str.lower, hosts)
        for spelling in spellings
    )


@cache
def _certificates() -> SSLContext:
    return httpx.create_ssl_context()


async def fetch(url: str, place: str, hosts: Sequence[str], most_bytes: int, deadline: float) -> bytes:
    """`deadline` is by the event loop's clock. Raises InvalidRequest."""
    try:
        certificates = await asyncio.to_thread(_certificates)
        async with (
            asyncio.timeout_at(deadline),
            httpx.AsyncClient(
                verify=certificates, timeout=None, headers={"Accept-Encoding": "identity"}
            ) as client,
        ):
            return await _follow(client, httpx.URL(url), hosts, most_bytes)
    except _Refused as error:
        problem = str(error)
    except TimeoutError:
        problem = f"did not arrive within {FETCH_TIMEOUT_S:g} s"
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        problem = f"could not be fetched ({type(error).__name__})"
    raise InvalidRequest(f"The picture at `{place}` {problem}.", place, "invalid_image_url")


async def _follow(client: httpx.AsyncClient, url: httpx.URL, hosts: Sequence[str], most_bytes: int) -> bytes:
    for _ in range(1 + MAX_REDIRECTS):
        if not is_allowed(url, hosts):
            origin = show(f"{url.scheme}://{url.netloc.decode()}")
            raise _Refused(f"is at {origin}, which is not in --allowed-media-hosts; send it as a data: URL")
        async with client.stream("GET", url) as response:
            if response.next_request:
                url = response.next_request.url
                continue
            if response.status_code != 200:
                raise _Refused(f"could not be fetched (status {response.status_code})")
            data = bytearray()
            async for piece in response.aiter_raw():
                data += piece
                if len(data) > most_bytes:
                    raise _Refused(
                        f"is over the {most_bytes:,} bytes that are left for this request's pictures"
                    )
            return bytes(data)
    raise _Refused(f"is behind over {MAX_REDIRECTS} redirects")
