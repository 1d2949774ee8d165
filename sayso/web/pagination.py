"""Lists stay plain arrays. A page shorter than `limit` is the last; an item is the next cursor."""

from collections.abc import Callable, Sequence
from typing import Annotated, TypeVar

from pydantic import Field

from sayso.runtime.core.errors import Invalid
from sayso.runtime.queries.lookup import MAX_LISTED

T = TypeVar("T")

_AFTER = "The id of the last item of the page before."
Limit = Annotated[int, Field(ge=1, le=MAX_LISTED, description="How many items at most.")]
After = Annotated[str, Field(max_length=2000, description=_AFTER)]
AfterNumber = Annotated[int, Field(ge=0, lt=2**53, description=_AFTER)]


def following(
    items: Sequence[T], identify: Callable[[T], str], after: str, limit: int | None
) -> Sequence[T]:
    """A page of a list that is not in the order of its ids."""
    ids = ["", *map(identify, items)]
    if after not in ids:
        raise Invalid("after: That item is not in the list any more. Name the one before it.")
    return items[ids.index(after) :][:limit]
