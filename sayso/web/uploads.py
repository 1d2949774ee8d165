"""Attachments of a message, sent as base64 in JSON or as the parts of a multipart form."""

import asyncio
import base64
import io
import re
from collections.abc import Sequence
from typing import Annotated, Self, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field
from quart import request
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import FormDataParser

from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.values import Json, Person
from sayso.runtime.core.workspaces import UPLOADS
from sayso.runtime.runs import sessions
from sayso.web.http import (
    MAX_BODY_BYTES,
    Body,
    engine,
    raw_body,
    release_body_lock,
    report_disk_errors,
    upload_limit,
    validate,
)

MAX_FILES = 20
MAX_PARTS = 100
MAX_HEADER_BYTES = 128 * 2**10  # The limit for the headers of all parts together.
UPLOAD_SECONDS = 600
# The form parser accepts all three kinds of line ending.
_LINE_BREAK = rb"(?:\r\n|\n|\r)"
_BLANK_LINE = re.compile(rb"\r\n\r\n|\r\r|\n\n")

B = TypeVar("B", bound=Body)


def _decode_base64(value: object) -> object:
    """Decode base64, ignoring any line breaks and the prefix of a data URL."""
    if not isinstance(value, str):
        return value
    try:
        encoded = value.rpartition(";base64,")[2].encode().translate(None, b" \t\r\n")
        return base64.b64decode(encoded, validate=True)
    except ValueError:
        raise ValueError("it is not base64") from None


class Attachment(Body):
    # Other fields are dropped. With a `key` or a `ref`, a caller could name someone else's file.
    model_config = ConfigDict(extra="ignore")

    name: str = Field(min_length=1, max_length=255)
    data: Annotated[bytes, BeforeValidator(_decode_base64)] | None = None
    media_type: str | None = Field(None, max_length=255)
    size: int | None = Field(None, ge=0, lt=2**53)  # For a file sent without its data.
    voice: bool = False


class WithFiles(Body):
    """A body that may also be sent as a multipart form, whose files become its `attachments`."""

    attachments: list[Attachment] | None = Field(None, max_length=MAX_FILES)

    @classmethod
    async def from_request(cls) -> Self:
        if request.mimetype != "multipart/form-data":
            return await large_json(cls)
        return await asyncio.to_thread(
            _parse_form, cls, await _read_large_body(), request.mimetype_params
        )


def max_total_bytes() -> int:
    """Return how many bytes of files fit in one multipart form, beside its text."""
    return upload_limit(engine()) - MAX_BODY_BYTES


async def _read_large_body() -> bytes:
    request.body_timeout = UPLOAD_SECONDS
    return await raw_body(upload_limit(engine()))


async def large_json(kind: type[B]) -> B:
    """Read and validate a JSON body that may contain files. A large one is parsed in a thread."""
    data = await _read_large_body()
    if len(data) > MAX_BODY_BYTES:
        return await asyncio.to_thread(validate, kind, data)
    return validate(kind, data)


def _parse_form(kind: type[B], data: bytes, options: dict[str, str]) -> B:
    parser = FormDataParser(
        lambda *_, **__: io.BytesIO(),
        silent=False,
        max_form_parts=MAX_PARTS,
        max_form_memory_size=MAX_BODY_BYTES,
    )
    try:
        _limit_headers(data, options.get("boundary", "").encode())
        _, fields, parts = parser.parse(io.BytesIO(data), "multipart/form-data", len(data), options)
    except RequestEntityTooLarge:
        text = f"over {MAX_BODY_BYTES // 2**20} MiB in one piece that is not a file"
        raise Invalid(f"The form has over {MAX_PARTS} parts, or {text}.") from None
    except ValueError as error:
        raise Invalid(f"The form cannot be read: {error}.") from None
    # A browser turns each line break of a field into CRLF.
    given: Json = {name: value.replace("\r\n", "\n") for name, value in fields.items()}
    files = [
        {"name": part.filename, "mediaType": part.mimetype or None, "data": part.read()}
        for _, part in parts.items(multi=True)
    ]
    return validate(kind, given | ({"attachments": files} if files else {}))


def _limit_headers(data: bytes, boundary: bytes) -> None:
    """Limit the total size of the parts' headers.

    The parser limits only each part's headers, and reads headers a hundred times slower than data.
    """
    opening = re.compile(rb"--%s[^\S\r\n]*+%s" % (re.escape(boundary), _LINE_BREAK))
    remaining, start = MAX_HEADER_BYTES, 0
    while boundary and (part := opening.search(data, start)):
        if end := _BLANK_LINE.search(data, part.end(), part.end() + remaining):
            remaining, start = remaining - (end.end() - part.end()), part.start() + 1
        elif len(data) - part.end() > remaining:
            raise Invalid(f"The form's part headers are over {MAX_HEADER_BYTES // 2**10} KiB.")
        else:
            return  # The form is truncated, which the parser will report.


async def store(attachments: Sequence[Attachment], sender: Person) -> tuple[Json, ...]:
    """Save the attachments to disk, and return their records for the run.

    A file that is too large gets a record but is not saved. The data is removed from `attachments`,
    which would otherwise hold it in memory for as long as the request waits.
    """
    current_engine, records = engine(), []
    # A new session has no folder yet, so use the sender's upload folder. It is erased with them.
    folder = sessions.folder_prefix(sender.tenant, sender.id) + UPLOADS
    for attachment in attachments:
        record = attachment.model_dump(by_alias=True, exclude={"data"}, exclude_defaults=True)
        if attachment.data is not None:
            record["size"] = len(attachment.data)
            if len(attachment.data) <= current_engine.config.limits.max_file_bytes:
                with report_disk_errors():
                    file = await asyncio.to_thread(
                        current_engine.config.workspaces.keep,
                        folder,
                        attachment.name,
                        attachment.data,
                        "",
                    )
                record["key"] = file.key
            attachment.data = None
        records.append(record)
    await release_body_lock()
    return tuple(records)
