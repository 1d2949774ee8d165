"""The `ETag` and `If-Match` headers, which carry the versions of `runtime/core/versions.py`."""

from typing import Annotated, TypeVar

from pydantic import AfterValidator, Field
from quart import Response

from sayso.runtime.core import versions
from sayso.web.router import Header

R = TypeVar("R", bound=Response)


def _version(header: str) -> str | None:
    # A proxy that compresses a response marks its tag as weak.
    return None if header == "*" else header.removeprefix("W/").strip('"')


IfMatch = Annotated[
    str | None,
    Header("If-Match"),
    AfterValidator(_version),
    Field(description="An `ETag` from an earlier response. If it is outdated, the answer is 412."),
]


def tagged(response: R, editable: object) -> R:
    """Give a response the version of what it describes."""
    response.set_etag(versions.of(editable))
    return response
