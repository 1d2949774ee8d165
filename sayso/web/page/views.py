"""The page's own routes: signing in and out, the page, and what fills it."""

import asyncio

from quart import Blueprint, Response, request

from sayso.runtime import lookup, tokens
from sayso.runtime.agents import FIRST_AGENT
from sayso.runtime.errors import NotFound
from sayso.runtime.ports.store import Tx
from sayso.runtime.values import Json
from sayso.web import auth, uploads
from sayso.web.http import answer, engine, stream
from sayso.web.page import history, render
from sayso.web.page.feed import Feed

routes = Blueprint("page", __name__)
# A browser asks whether a script has changed, so an upgrade never meets the old one.
routes.record_once(lambda setup: setup.app.config.update(SEND_FILE_MAX_AGE_DEFAULT=0))


@routes.get("/login")
@auth.public
async def sign_in() -> Response:
    if request.method == "HEAD":  # As a link checker asks. It must not use the link up.
        return Response("")
    link = request.args.get("token", "")
    # Looked up first, so that a stranger's guesses cost no write.
    known = await engine().read(lambda tx: tokens.holder(tx, link, "link"))
    secret = await engine().write(lambda work: tokens.sign_in(work.tx, link)) if known else None
    if secret is None:
        return _notice(401, "This link has been used, or has expired")
    response = Response("", 303, {"Location": "/"})
    response.set_cookie(
        auth.cookie_name(),
        secret,
        max_age=tokens.LIFETIME["browser"],
        httponly=True,
        samesite="Lax",
        # Any proxy is believed here: a false word can only make the cookie stricter.
        secure="https" in (request.scheme, request.headers.get("X-Forwarded-Proto")),
    )
    return response


@routes.post("/logout")
async def sign_out() -> Response:
    cookie = request.cookies.get(auth.cookie_name(), "")
    await engine().write(lambda work: tokens.revoke(work.tx, cookie))
    response = answer()
    response.delete_cookie(auth.cookie_name())
    return response


@routes.get("/")
@auth.public
async def chat() -> Response:
    if (viewer := await auth.cookie_holder()) is None:
        return _notice(401, "Sign in to Sayso")
    session = None
    if session_id := request.args.get("session"):
        try:
            session = await engine().read(lambda tx: lookup.session(tx, viewer, session_id))
        except NotFound:
            return _notice(404, "There is no such conversation")
    agent_id = session.agent_id if session else FIRST_AGENT
    agent = await engine().read(lambda tx: tx.agents.get(id=agent_id, tenant=viewer.tenant))
    chosen = (session.model if session else None) or (agent.model if agent else None)
    model = engine().deps.models.by_name.get(chosen or "default")
    html = render.templates.get_template("chat.html").render(
        viewer=viewer,
        session=session,
        agent_id=agent_id,
        model=model.name if model else "",
        page_header=auth.PAGE_HEADER,
        max_files=uploads.MAX_FILES,
        max_file_bytes=engine().deps.limits.max_file_bytes,
    )
    return Response(html)


@routes.get("/page/feed")
async def feed() -> Response:
    viewer, session_id = auth.caller(), request.args.get("session", "")
    if session_id:
        await engine().read(lambda tx: lookup.session(tx, viewer, session_id))
    cookie = request.cookies.get(auth.cookie_name())
    return stream(Feed(engine(), viewer, session_id).frames(cookie))


@routes.get("/page/turns-before/<run_id>")
async def turns_before(run_id: str) -> Response:
    viewer = auth.caller()

    def read(tx: Tx) -> tuple[list[history.Turn], bool]:
        run = lookup.run(tx, viewer, run_id)
        session = lookup.session(tx, viewer, run.session_id)
        runs, more = history.page(tx, session.id, before=run)
        return history.turns(tx, runs), more

    def draw(turns: list[history.Turn]) -> list[Json]:
        drawn = (render.turn(turn, viewer) for turn in turns)
        return [turn.view(turn.fragments()) for turn in drawn]

    turns, more = await engine().read(read)
    return answer({"turns": await asyncio.to_thread(draw, turns), "more": more})


def _notice(status: int, title: str) -> Response:
    html = render.templates.get_template("notice.html").render(status=status, title=title)
    return Response(html, status)
