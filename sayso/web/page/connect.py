"""The pages on which a person connects their own account: the Connect link, and the way back.

The link is the only proof of who is connecting, since people in a chat have no console sign-in.
Someone could pass their own link to a victim, to get the victim's account. So the first page names
the person, and only a browser that has confirmed that page can finish the sign-in.
"""

import hmac
import secrets
from collections.abc import Awaitable, Callable
from functools import partial, wraps

from quart import Blueprint, Response, request

from sayso.runtime.approvals import connect_links
from sayso.runtime.approvals.connect_links import PATH
from sayso.runtime.core.errors import Forbidden, NotFound, Refused
from sayso.runtime.core.records import Decision
from sayso.runtime.core.values import digest
from sayso.runtime.runs import decisions
from sayso.web import auth
from sayso.web.http import engine
from sayso.web.page import frame

View = Callable[..., Awaitable[Response]]

routes = Blueprint("connect", __name__, url_prefix=PATH)
BROWSER_COOKIE = "sayso_connect"  # A random value that tells one browser from another.
COOKIE_SECONDS = 3600
MAX_FORM_BYTES = 1000


def _public_page(view: View) -> View:
    """Serve a page without a sign-in, and show a refusal on it, with no link to the console."""

    @wraps(view)
    async def show(**arguments: str) -> Response:
        try:
            return await view(**arguments)
        except Refused as refusal:
            status = {NotFound: 404, Forbidden: 403}.get(type(refusal), 409)
            return frame.plain("connect.html", status, stage="failed", text=str(refusal))

    auth.public(view)
    return show


@routes.get("/requests/<decision_id>")
@auth.page
async def own_link(decision_id: str) -> Response:
    """Lead the asker, who is signed in to the console, to their link. This address is no secret."""
    for decision in await auth.read_as_caller(connect_links.awaited):
        if decision.id == decision_id:
            return Response("", 303, {"Location": connect_links.link(engine().config, decision)})
    raise NotFound("No such request waits for your sign-in.")


@routes.get("/<token>")
@_public_page
async def confirm(token: str) -> Response:
    decision = await _find(token)
    service = connect_links.service_of(engine().config, decision)
    browser = request.cookies.get(BROWSER_COOKIE) or secrets.token_hex(16)
    values = {"person": decision.asker, "service": service, "proof": digest(browser, token)}
    response = frame.plain("connect.html", 200, stage="confirm", **values)
    _set_cookie(response, BROWSER_COOKIE, browser, service.gateway_url)
    return response


@routes.post("/<token>")
@_public_page
async def start(token: str) -> Response:
    decision, browser = await _find(token), request.cookies.get(BROWSER_COOKIE, "")
    is_small = 0 < (request.content_length or 0) <= MAX_FORM_BYTES
    proof = (await request.form).get("proof", "") if is_small else ""
    is_foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
    is_confirmed = hmac.compare_digest(proof.encode(), digest(browser, token).encode())
    if is_foreign or not (browser and is_confirmed):
        raise Forbidden("Open the link again, and confirm on its page. That needs cookies.")
    service = connect_links.service_of(engine().config, decision)
    started = await service.start_sign_in(decision, browser)
    # The content security policy lets no form redirect to another site, so this page moves on.
    response = frame.plain("connect.html", stage="leaving", service=service, url=started.url)
    _set_cookie(response, BROWSER_COOKIE, browser, service.gateway_url)
    _set_cookie(response, _flow_cookie(started.state), token, service.gateway_url)
    return response


@routes.get("/<issuer>/callback")
@_public_page
async def callback(issuer: str) -> Response:
    cookie = _flow_cookie(request.args.get("state", ""))
    token, browser = request.cookies.get(cookie), request.cookies.get(BROWSER_COOKIE)
    if not (token and browser):
        raise Forbidden(
            "This sign-in is over, or did not begin in this browser. Open your link here."
        )
    decision = await _find(token)
    service, person = connect_links.service_of(engine().config, decision), decision.asker
    query = request.query_string.decode(errors="replace")
    await service.finish_sign_in(decision, browser, f"{service.gateway_url}{request.path}?{query}")
    await engine().write(lambda work: work.audit("connected", person, service=service.name))
    # One sign-in serves all of the person's runs that wait for this service.
    for waiting in await engine().read(partial(connect_links.awaited, person=person)):
        if waiting.service == service.name:
            resume = partial(decisions.resume_after_sign_in, decision_id=waiting.id)
            await engine().write_with_retry(resume)
    response = frame.plain("connect.html", stage="done", service=service, person=person)
    response.delete_cookie(cookie, path=PATH)
    return response


async def _find(token: str) -> Decision:
    return await engine().read(partial(connect_links.find, config=engine().config, token=token))


def _flow_cookie(state: str) -> str:
    """Return the name of the cookie that tells the callback which link a sign-in began with."""
    return f"{BROWSER_COOKIE}_{digest(state)[:12]}"


def _set_cookie(response: Response, name: str, value: str, gateway_url: str) -> None:
    secure = gateway_url.startswith("https:")
    response.set_cookie(
        name, value, max_age=COOKIE_SECONDS, path=PATH, httponly=True, samesite="Lax", secure=secure
    )
