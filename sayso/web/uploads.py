"""Files that come with a message, as base64 records in JSON or as the parts of a form."""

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
from werkzeug.sansio.multipart import BLANK_LINE_RE, LINE_BREAK

from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.values import Json, Person
from sayso.runtime.core.workspaces import UPLOADS
from sayso.runtime.runs import sessions
from sayso.web.http import (
    MAX_BODY_BYTES,
    Body,
    checked,
    end_turn,
    engine,
    raw_body,
    storing,
    upload_limit,
)

MAX_FILES = 20
MAX_PARTS = 100
MAX_HEADER_BYTES = 128 * 2**10  # Of all parts together.
UPLOAD_SECONDS = 600

B = TypeVar("B", bound=Body)


def _decoded(value: object) -> object:
    """Line breaks may stay in, as `base64` writes them, and so may the start of a data URL."""
    if not isinstance(value, str):
        return value
    try:
        letters = value.rpartition(";base64,")[2].encode().translate(None, b" \t\r\n")
        return base64.b64decode(letters, validate=True)
    except ValueError:
        raise ValueError("it is not base64") from None


class Attachment(Body):
    # All else is dropped. With a `key` or a `ref`, a caller could name bytes that are not theirs.
    model_config = ConfigDict(extra="ignore")

    name: str = Field(min_length=1, max_length=255)
    data: Annotated[bytes, BeforeValidator(_decoded)] | None = None
    media_type: str | None = Field(None, max_length=255)
    size: int | None = Field(None, ge=0, lt=2**53)  # Of a file that comes without its data.
    voice: bool = False


class WithFiles(Body):
    """It may also come as a form, whose files become its `attachments`."""

    attachments: list[Attachment] | None = Field(None, max_length=MAX_FILES)

    @classmethod
    async def of_request(cls) -> Self:
        if request.mimetype != "multipart/form-data":
            return await large_json(cls)
        return await asyncio.to_thread(_form, cls, await _large_body(), request.mimetype_params)


async def _large_body() -> bytes:
    request.body_timeout = UPLOAD_SECONDS
    return await raw_body(upload_limit(engine()))


async def large_json(kind: type[B]) -> B:
    data = await _large_body()
    if len(data) > MAX_BODY_BYTES:
        return await asyncio.to_thread(checked, kind, data)
    return checked(kind, data)


def _form(kind: type[B], data: bytes, options: dict[str, str]) -> B:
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
    return checked(kind, given | ({"attachments": files} if files else {}))


def _limit_headers(data: bytes, boundary: bytes) -> None:
    """The parser bounds only each part's, and is a hundred times slower on them than on data."""
    opening = re.compile(rb"--%s[^\S\r\n]*+%s" % (re.escape(boundary), LINE_BREAK))
    left, start = MAX_HEADER_BYTES, 0
    while boundary and (part := opening.search(data, start)):
        if end := BLANK_LINE_RE.search(data, part.end(), part.end() + left):
            left, start = left - (end.end() - part.end()), part.start() + 1
        elif len(data) - part.end() > left:
            raise Invalid(f"The form's part headers are over {MAX_HEADER_BYTES // 2**10} KiB.")
        else:
            return  # It is cut short, as the parser will say.


async def kept(attachments: Sequence[Attachment], sender: Person) -> tuple[Json, ...]:
    """The records for a run, once their bytes are on disk. Of one too large, only its name is.

    The bytes are taken out of `attachments`, which live for as long as the request waits.
    """
    gateway, records = engine(), []
    # A new session has no folder yet. This one is erased with the person, as theirs are.
    folder = sessions.folder_prefix(sender.tenant, sender.id) + UPLOADS
    for one in attachments:
        record = one.model_dump(by_alias=True, exclude={"data"}, exclude_defaults=True)
        if one.data is not None:
            record["size"] = len(one.data)
            if len(one.data) <= gateway.config.limits.max_file_bytes:
                with storing():
                    file = await asyncio.to_thread(
                        gateway.config.workspaces.keep, folder, one.name, one.data, ""
                    )
                record["key"] = file.key
            one.data = None
        records.append(record)
    await end_turn()
    return tuple(records)
