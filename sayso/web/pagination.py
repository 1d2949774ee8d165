"""Pagination parameters for the API's lists.

A list is a plain array. The id of its last item is the cursor for the next page, and a page that is
shorter than `limit` is the last.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, TypeVar

from pydantic import Field

from sayso.runtime.core.errors import Invalid
from sayso.runtime.queries.lookup import MAX_LISTED

T = TypeVar("T")

_AFTER = "The id of the last item of the previous page."
Limit = Annotated[int, Field(ge=1, le=MAX_LISTED, description="The maximum number of items.")]
After = Annotated[str, Field(max_length=2000, description=_AFTER)]
AfterNumber = Annotated[int, Field(ge=0, lt=2**53, description=_AFTER)]


def page_after(
    items: Sequence[T], identify: Callable[[T], str], after: str, limit: int | None
) -> Sequence[T]:
    """Return the items after the one whose id is `after`, for a list that is not sorted by id."""
    ids = ["", *map(identify, items)]
    if after not in ids:
        raise Invalid("after: That item is not in the list any more. Name the one before it.")
    return items[ids.index(after) :][:limit]
