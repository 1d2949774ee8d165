"""Tokens, people, pairing codes and linked accounts."""

from typing import Literal

from pydantic import Field
from quart import Blueprint, Response, request

from sayso.runtime import membership, pairing, tokens, views
from sayso.runtime.values import Role
from sayso.web.auth import bearer_only, caller, sign_in_link
from sayso.web.http import Body, answer, body, engine

routes = Blueprint("people", __name__, url_prefix="/api/v1")


class NewToken(Body):
    user: str
    tenant: str | None = None
    role: Role = "member"
    expires_in: int | None = Field(None, ge=1, le=10**10)  # Seconds.


class Code(Body):
    code: str | None = Field(None, max_length=100)


class Other(Body):
    account: str


@routes.post("/tokens")
async def create_token() -> Response:
    by, new = caller(), await body(NewToken)
    user, tenant = new.user.strip(), (new.tenant or by.tenant).strip()
    secret, token = await engine().write(
        lambda work: tokens.create(work.tx, by, user, tenant, new.role, new.expires_in)
    )
    return answer(views.token(token) | {"token": secret})


@routes.get("/tokens")
async def list_tokens() -> Response:
    by = caller()
    return answer([views.token(t) for t in await engine().read(lambda tx: tokens.listed(tx, by))])


@routes.delete("/tokens/<token_id>")
async def revoke_token(token_id: str) -> Response:
    by = caller()
    await engine().write(lambda work: tokens.withdraw(work.tx, by, token_id))
    return answer()


@routes.post("/login-links")
@bearer_only  # Or a browser's sign-in could renew itself for ever.
async def login_link() -> Response:
    by = caller()
    secret = await engine().write(lambda work: tokens.issue(work.tx, by, "link"))
    return answer({"url": sign_in_link(request.host_url, secret)})


@routes.get("/people")
async def list_people() -> Response:
    by, known = caller(), engine().deps.people
    return answer(await engine().read(lambda tx: membership.listed(tx, by, known)))


@routes.put("/people/<person_id>/access")
async def add_person(person_id: str) -> Response:
    by = caller()
    await engine().write(lambda work: pairing.let_in(work, by, person_id))
    return answer()


@routes.delete("/people/<person_id>/access")
async def remove_person(person_id: str) -> Response:
    by = caller()
    return answer({"removed": await engine().write(lambda w: membership.remove(w, by, person_id))})


@routes.delete("/people/<person_id>")
async def erase_person(person_id: str) -> Response:
    return answer(dict(await engine().erase(person_id, caller())))


@routes.put("/people/<person_id>/link")
async def link_accounts(person_id: str) -> Response:
    by, other = caller(), (await body(Other)).account
    await engine().write(lambda work: membership.link(work, by, person_id, other))
    return answer()


@routes.delete("/people/<person_id>/link")
async def unlink_account(person_id: str) -> Response:
    by = caller()
    await engine().write(lambda work: membership.unlink(work, by, person_id))
    return answer()


@routes.post("/link")
async def link_own() -> Response:
    """As `/link` in a chat: without a code it makes one."""
    by, code = caller(), (await body(Code)).code
    if code is None:
        return answer({"code": await engine().write(lambda w: membership.offer_link(w, by))})
    other = await engine().write(lambda work: membership.take_link(work, by, code))
    return answer({"linked": other.id})


@routes.get("/pairings")
async def list_pairings() -> Response:
    by = caller()
    found = await engine().read(lambda tx: pairing.waiting(tx, by))
    return answer([views.pairing(one) for one in found])


@routes.post("/pairings/<code>/<any(accept, refuse):choice>")
async def settle_pairing(code: str, choice: Literal["accept", "refuse"]) -> Response:
    by, accept = caller(), choice == "accept"
    settled = await engine().write(lambda work: pairing.settle(work, by, code, accept=accept))
    return answer(views.pairing(settled))
