"""The two routes of single sign-on: to the provider, and back from it.

A sign-in that is under way is an encrypted cookie, so any node can finish it, and only in the
browser that began it.
"""

import re
from dataclasses import asdict
from functools import partial

import orjson
from quart import Blueprint, Response, request

from sayso.runtime.admin import single_sign_on
from sayso.runtime.core import clock
from sayso.runtime.core.encryption import WrongKey
from sayso.runtime.core.errors import Forbidden, NotFound, Refused
from sayso.runtime.core.values import Json, digest
from sayso.runtime.ports.single_sign_on import PATH, Attempt, SingleSignOn
from sayso.web import auth
from sayso.web.http import engine
from sayso.web.page import frame

routes = Blueprint("single_sign_on", __name__, url_prefix=PATH)
ATTEMPT_SECONDS = 900
_OWN_PAGE = re.compile(r"/(?![/\\]|login)[!-~]{0,1000}")  # Browsers take // and /\ for other sites.


@routes.get("")
@auth.public
@auth.page
async def begin() -> Response:
    """Send the browser to the provider. `next` is the page to show after the sign-in."""
    sso, wanted = _settings(), request.args.get("next", "")
    try:
        url, attempt = await sso.provider.begin()
    except Refused as refusal:
        return _sign_in_page(refusal)
    kept = {
        "attempt": asdict(attempt),
        "next": wanted if _OWN_PAGE.fullmatch(wanted) else "/",
        "until": clock.now() + ATTEMPT_SECONDS,
    }
    response = Response("", 303, {"Location": url})
    response.set_cookie(
        _cookie_name(attempt.state),
        engine().config.cipher.encrypt(orjson.dumps(kept).decode()),
        max_age=ATTEMPT_SECONDS,
        path=PATH,
        httponly=True,
        samesite="Lax",
        secure=sso.gateway_url.startswith("https:"),
    )
    return response


@routes.get("/callback")
@auth.public
@auth.page
async def finish() -> Response:
    sso, state = _settings(), request.args.get("state", "")
    try:
        kept = _kept_attempt(state)
        who = await sso.provider.finish(Attempt(**kept["attempt"]), request.args.to_dict())
        job = partial(single_sign_on.sign_in, who=who, sso=sso, guard=engine().guard)
        if isinstance(outcome := await engine().write(job), Refused):
            raise outcome
    except Refused as refusal:
        response = _sign_in_page(refusal)
    else:
        response = auth.signed_in(outcome, sso.session_seconds, kept["next"])
    response.delete_cookie(_cookie_name(state), path=PATH)
    return response


def _settings() -> SingleSignOn:
    if (sso := engine().config.single_sign_on) is None:
        raise NotFound("Single sign-on is not set up.")
    return sso


def _kept_attempt(state: str) -> Json:
    over = Forbidden("This sign-in is over, or did not begin in this browser. Try again.")
    try:
        text = engine().config.cipher.decrypt(request.cookies.get(_cookie_name(state), ""))
        kept: Json = orjson.loads(text)
        is_valid = kept["attempt"]["state"] == state and kept["until"] > clock.now()
    except (WrongKey, ValueError, LookupError, TypeError):
        raise over from None
    if not is_valid:
        raise over
    return kept


def _cookie_name(state: str) -> str:
    """Each attempt has its own cookie, so that two tabs can sign in at once."""
    return f"sayso_sso_{digest(state)[:12]}"


def _sign_in_page(refusal: Refused) -> Response:
    return frame.notice(401, engine().config.secrets.mask(str(refusal)), sso_failed=True)
