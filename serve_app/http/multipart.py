"""Read a form with one file and a few short fields, and pass the file on as it arrives."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from model_runtime.errors import InvalidRequest

MAX_OVERHEAD_BYTES = 64 * 1024  # of a form, besides its file
_MAX_FIELDS = 16
_MAX_FILENAME_LENGTH = 255


class FormReader:
    """`fields` and `filename` fill as the form is read. Raises InvalidRequest."""

    def __init__(self, headers: Mapping[str, str], file_field: str) -> None:
        media_type, options = parse_options_header(headers.get("content-type"))
        if media_type != b"multipart/form-data" or not options.get(b"boundary"):
            raise InvalidRequest("The body must be multipart/form-data, as `curl -F` sends it.")
        self.fields: dict[str, str] = {}
        self.filename: str | None = None
        self._boundary, self._file_field = options[b"boundary"], file_field
        self._header, self._value, self._file = bytearray(), bytearray(), bytearray()
        self._name = ""
        self._num_parts = self._num_file_bytes = 0
        self._ended = False

    async def file_parts(
        self,
        body: AsyncIterable[bytes],
        part_bytes: int,
        in_thread: Callable[[Callable[[], Any]], Awaitable[Any]],
    ) -> AsyncIterator[bytes]:
        """The file, in parts of `part_bytes` and a last shorter one."""
        num_bytes = 0
        try:
            parser = self._parser()
            async for piece in body:
                await in_thread(partial(parser.write, piece))
                num_bytes += len(piece)
                if num_bytes - self._num_file_bytes > MAX_OVERHEAD_BYTES:
                    raise InvalidRequest(f"The form holds too much besides a file in `{self._file_field}`.")
                while len(self._file) >= part_bytes:
                    yield bytes(self._file[:part_bytes])
                    del self._file[:part_bytes]
        except (FormParserError, UnicodeDecodeError) as error:
            raise InvalidRequest(f"The form is not valid: {error}.") from None
        if not self._ended:
            raise InvalidRequest("The form is cut short.")
        if self._file:
            yield bytes(self._file)

    def _parser(self) -> MultipartParser:
        return MultipartParser(
            self._boundary,
            {
                "on_part_begin": self._begin_part,
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_part_data": self._add_data,
                "on_part_end": self._end_part,
                "on_end": partial(setattr, self, "_ended", True),
            },
        )

    def _begin_part(self) -> None:
        self._name = ""
        self._num_parts += 1
        if self._num_parts > _MAX_FIELDS:
            raise InvalidRequest(f"The form has more than {_MAX_FIELDS} fields.")

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            options = parse_options_header(bytes(self._value))[1]
            self._name = options.get(b"name", b"").decode()
            if self._name == self._file_field:
                self._begin_file(options.get(b"filename"))
        self._header.clear()
        self._value.clear()

    def _begin_file(self, filename: bytes | None) -> None:
        field = self._file_field
        if filename is None or self.filename is not None:
            raise InvalidRequest(f"`{field}` must be one file, as with `curl -F {field}=@PATH`.", field)
        self.filename = filename.decode(errors="replace")
        if len(self.filename) > _MAX_FILENAME_LENGTH or "\0" in self.filename:
            raise InvalidRequest(
                f"A file's name has at most {_MAX_FILENAME_LENGTH} characters, and no NUL.", field
            )

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == self._file_field:
            self._file += data[start:end]
            self._num_file_bytes += end - start
        else:
            self._value += data[start:end]

    def _end_part(self) -> None:
        if self._name != self._file_field:
            self.fields[self._name] = self._value.decode()
        self._value.clear()
