"""Routes for signing in and out, the chat page, and the page's updates."""

import asyncio

from quart import Blueprint, Response, request

from sayso.runtime.admin import tokens
from sayso.runtime.core import i18n
from sayso.runtime.core.records import Run
from sayso.runtime.core.values import Json
from sayso.runtime.people import access
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import lookup, turns
from sayso.web import auth, uploads
from sayso.web.api.managed_settings import managed
from sayso.web.http import engine, envelope, server_settings, stream
from sayso.web.page import frame, render
from sayso.web.page.feed import LISTED, MAX_LISTED, Feed

# A model with such a window usually runs on one CPU. A title would cost it its cached prompt.
SMALL_WINDOW = 8192

routes = Blueprint("page", __name__)
# Make browsers revalidate static files, so that they never use an old script after an upgrade.
routes.record_once(lambda setup: setup.app.config.update(SEND_FILE_MAX_AGE_DEFAULT=0))


@routes.get("/login")
@auth.public
async def sign_in() -> Response:
    if request.method == "HEAD":  # Link checkers send HEAD, which must not use up the link.
        return Response("")
    link = request.args.get("token", "")
    # Read first, so that guessing tokens causes no writes.
    known = await engine().read(lambda tx: tokens.holder(tx, link, "link"))
    secret = await engine().write(lambda work: tokens.sign_in(work.tx, link)) if known else None
    if secret is None:
        return frame.notice(401, "", used_link=True)
    return auth.signed_in(secret, tokens.LIFETIME["browser"])


@routes.post("/logout")
async def sign_out() -> Response:
    cookie = request.cookies.get(auth.cookie_name(), "")
    await engine().write(lambda work: tokens.revoke(work.tx, cookie))
    response = envelope()
    response.delete_cookie(auth.cookie_name())
    return response


@routes.get("/")
@auth.page
async def chat() -> Response:
    """Show a new chat with `agent`, or a `session`: perhaps `at` a run, or `before` an edit."""
    viewer, query = auth.caller(), request.args

    def read(tx: Tx) -> Json:
        session = lookup.session(tx, viewer, query["session"]) if query.get("session") else None
        agents = access.usable_agents(tx, viewer, enabled=True)
        if session:
            agent = lookup.session_agent(tx, session)
        else:
            requested = [agent for agent in agents if str(agent.id) == query.get("agent")]
            agent = next(iter(requested or agents), None)
        sought = turns.runs_by_id(tx, session, (query.get("at", ""),)) if session else []
        fork = turns.fork_to_show(tx, session, sought[0]) if session and sought else None
        return {"session": session, "agents": agents, "agent": agent, "fork": fork}

    found, models = await engine().read(read), engine().config.models
    chosen = next(
        (record.model for record in (found["session"], found["agent"]) if record and record.model),
        "",
    )
    model = models.by_name.get(chosen or models.default)
    is_small = model is None or model.context_tokens <= SMALL_WINDOW
    return await frame.show(
        "chat.html",
        model=model.name if model else "",
        model_titles=server_settings().model_titles and not is_small,
        max_listed=MAX_LISTED,
        lacks_model=managed().lacks_model,
        max_files=uploads.MAX_FILES,
        max_file_bytes=engine().config.limits.max_file_bytes,
        max_total_bytes=uploads.max_total_bytes(),
        **found,
    )


@routes.get("/page/feed")
async def feed() -> Response:
    viewer, session_id = auth.caller(), request.args.get("session", "")
    before = request.args.get("before", "")

    def read(tx: Tx) -> Run | None:
        session = lookup.session(tx, viewer, session_id)
        return next(iter(turns.runs_by_id(tx, session, (before,))), None)

    fork = await engine().read(read) if session_id else None
    cookie = request.cookies.get(auth.cookie_name())
    listed = min(max(request.args.get("listed", LISTED, int), LISTED), MAX_LISTED)
    return stream(Feed(engine(), viewer, session_id, fork, frame.language(), listed).frames(cookie))


@routes.get("/page/turns-before/<run_id>")
async def turns_before(run_id: str) -> Response:
    viewer = auth.caller()

    def read(tx: Tx) -> tuple[list[turns.StoredTurn], bool]:
        run, session = lookup.run_and_session(tx, viewer, run_id)
        runs, more = turns.page(tx, session, before=run)
        return turns.load(tx, runs, viewer), more

    def render_all(stored: list[turns.StoredTurn]) -> list[Json]:
        with i18n.use_language(frame.language()):
            rendered = (render.turn(turn, viewer) for turn in stored)
            return [turn.view(turn.fragments()) for turn in rendered]

    stored, more = await engine().read(read)
    return envelope({"turns": await asyncio.to_thread(render_all, stored), "more": more})
