"""Tokens, people, pairing codes and linked accounts."""

from typing import Literal

from pydantic import Field
from quart import request

from sayso.runtime.admin import membership, pairing, tokens
from sayso.runtime.core import views
from sayso.runtime.core.values import Role
from sayso.web import schemas
from sayso.web.auth import bearer_only, caller, read_as_caller, write_as_caller
from sayso.web.http import Answer, Body, answer, engine
from sayso.web.listener import sign_in_link
from sayso.web.pagination import After, Limit, following
from sayso.web.router import Routes
from sayso.web.schemas import Shape

routes = Routes("people", "/api/v1")


class NewToken(Body):
    user: str
    tenant: str | None = None
    role: Role = "member"
    expires_in: int | None = Field(None, ge=1, le=10**10, description="Seconds.")
    agents: list[int | str] | None = Field(
        None, max_length=1000, description="The only agents that it may use, by id or by name."
    )


class Code(Body):
    code: str | None = Field(None, max_length=100)


class Other(Body):
    account: str


class IssuedToken(schemas.Token):
    token: str


class LoginLink(Shape):
    url: str


class Member(Shape):
    id: str
    role: Role | Literal["removed", "no access"]
    linked: list[str]


class Removal(Shape):
    removed: list[str]


class Linking(Shape):
    code: str | None = None
    linked: str | None = None


@routes.post("/tokens")
async def create_token(body: NewToken) -> Answer[IssuedToken]:
    """Make a token, which is shown this once. For admins."""
    by = caller()
    user, tenant = body.user.strip(), (body.tenant or by.tenant).strip()
    secret, token = await engine().write(
        lambda w: tokens.create(w.tx, by, user, tenant, body.role, body.expires_in, body.agents)
    )
    return answer(views.token(token) | {"token": secret})


@routes.get("/tokens")
async def list_tokens(after: After = "", limit: Limit | None = None) -> Answer[list[schemas.Token]]:
    """List the tokens, oldest first. For admins."""
    found = await read_as_caller(tokens.listed)
    return answer([views.token(t) for t in following(found, lambda t: t.id, after, limit)])


@routes.delete("/tokens/<token_id>")
async def revoke_token(token_id: str) -> Answer[None]:
    """Revoke a token. For admins."""
    by = caller()
    await engine().write(lambda work: tokens.withdraw(work.tx, by, token_id))
    return answer()


@routes.post("/login-links")
@bearer_only  # Or a browser's sign-in could renew itself for ever.
async def login_link() -> Answer[LoginLink]:
    """Make a link that signs one browser in as the caller."""
    by = caller()
    secret = await engine().write(lambda work: tokens.issue(work.tx, by, "link"))
    return answer({"url": sign_in_link(request.host_url, secret)})


@routes.get("/people")
async def list_people(after: After = "", limit: Limit | None = None) -> Answer[list[Member]]:
    """List the people by id. For admins."""
    found = await read_as_caller(membership.listed, engine().config.people)
    return answer([person for person in found if person["id"] > after][:limit])


@routes.put("/people/<person_id>/access")
async def add_person(person_id: str) -> Answer[None]:
    """Let someone in. For admins."""
    await write_as_caller(pairing.let_in, person_id)
    return answer()


@routes.delete("/people/<person_id>/access")
async def remove_person(person_id: str) -> Answer[Removal]:
    """End someone's access, on each of their accounts. For admins."""
    return answer({"removed": await write_as_caller(membership.remove, person_id)})


@routes.delete("/people/<person_id>")
async def erase_person(person_id: str) -> Answer[dict[str, int]]:
    """Erase someone's data, and count what went. For admins."""
    return answer(dict(await engine().erase(person_id, caller())))


@routes.put("/people/<person_id>/link")
async def link_accounts(person_id: str, body: Other) -> Answer[None]:
    """Say that two accounts are one person. For admins."""
    await write_as_caller(membership.link, person_id, body.account)
    return answer()


@routes.delete("/people/<person_id>/link")
async def unlink_account(person_id: str) -> Answer[None]:
    """Part an account from those that it is linked with. For admins."""
    await write_as_caller(membership.unlink, person_id)
    return answer()


@routes.post("/link")
async def link_own(body: Code) -> Answer[Linking]:
    """Make a code to give from your other account, or give one."""
    if body.code is None:
        return answer({"code": await write_as_caller(membership.offer_link)})
    other = await write_as_caller(membership.take_link, body.code)
    return answer({"linked": other.id})


@routes.get("/pairings")
async def list_pairings() -> Answer[list[schemas.Pairing]]:
    """List the strangers who ask to be let in. For admins."""
    found = await read_as_caller(pairing.waiting)
    return answer([views.pairing(one) for one in found])


@routes.post("/pairings/<code>/<any(accept, refuse):choice>")
async def pairing_request(
    code: str, choice: Literal["accept", "refuse"]
) -> Answer[schemas.Pairing]:
    """Settle a stranger's request. For admins."""
    settled = await write_as_caller(pairing.settle, code, accept=choice == "accept")
    return answer(views.pairing(settled))
