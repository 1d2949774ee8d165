"""Console pages that list and search conversations."""

from typing import Annotated, Literal

from pydantic import Field

from sayso.runtime.core import views
from sayso.runtime.core.values import Json
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import listings
from sayso.web.api.sessions import SearchCursor, SessionCursor, search_as_caller
from sayso.web.auth import caller
from sayso.web.console.pages import FETCH_LIMIT, ROWS, page, rows
from sayso.web.http import engine


@page("/conversations")
async def conversations(
    show: Literal["all", "mine", "archived"] = "all", cursor: SessionCursor = ""
) -> Json:
    viewer, archived, mine = caller(), show == "archived", show == "mine"

    def read(tx: Tx) -> Json:
        found = listings.sessions(tx, viewer, cursor, FETCH_LIMIT, archived=archived, mine=mine)
        names = listings.agent_names(tx, viewer, found)
        return {"sessions": rows(found, views.session_cursor), "agents": names, "shown": show}

    return await engine().read(read)


@page("/search")
async def search(q: Annotated[str, Field(max_length=500)] = "", cursor: SearchCursor = "") -> Json:
    return {"results": await search_as_caller(q, cursor, ROWS), "words": q.strip()}
