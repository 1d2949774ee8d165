"""Routes for tokens, people, pairing codes and linked accounts."""

from typing import Literal

from pydantic import Field
from quart import request

from sayso.runtime.admin import membership, pairing, roles, tokens
from sayso.runtime.core import views
from sayso.runtime.core.values import Role
from sayso.web import schemas
from sayso.web.auth import bearer_only, caller, read_as_caller, write_as_caller
from sayso.web.etags import IfMatch, tagged
from sayso.web.http import Body, Envelope, engine, envelope
from sayso.web.listener import sign_in_link
from sayso.web.pagination import After, Limit, page_after
from sayso.web.router import Routes
from sayso.web.schemas import Schema

routes = Routes("people", "/api/v1")


class NewToken(Body):
    user: str
    tenant: str | None = None
    role: Role = "member"
    expires_in: int | None = Field(None, ge=1, le=10**10, description="Seconds.")
    agents: list[int | str] | None = Field(
        None, max_length=1000, description="The only agents that the token may use, by id or name."
    )


class Code(Body):
    code: str | None = Field(None, max_length=100)


class Other(Body):
    account: str


class NewRole(Body):
    role: Role


class IssuedToken(schemas.Token):
    token: str


class LoginLink(Schema):
    url: str


class Member(Schema):
    id: str
    name: str | None
    role: Role | Literal["removed", "no access"]
    linked: list[str]


class Removal(Schema):
    removed: list[str]


class Linking(Schema):
    code: str | None = None
    linked: str | None = None


@routes.post("/tokens")
async def create_token(body: NewToken) -> Envelope[IssuedToken]:
    """Create a token. Its secret is shown only in this response. For admins."""
    by = caller()
    user, tenant = body.user.strip(), (body.tenant or by.tenant).strip()
    secret, token = await engine().write(
        lambda w: tokens.create(w.tx, by, user, tenant, body.role, body.expires_in, body.agents)
    )
    return envelope(views.token(token) | {"token": secret})


@routes.get("/tokens")
async def list_tokens(
    after: After = "", limit: Limit | None = None
) -> Envelope[list[schemas.Token]]:
    """List the tokens, oldest first. For admins."""
    found = await read_as_caller(tokens.list_tokens)
    return envelope([views.token(t) for t in page_after(found, lambda t: t.id, after, limit)])


@routes.delete("/tokens/<token_id>")
async def revoke_token(token_id: str) -> Envelope[None]:
    """Revoke a token. For admins."""
    by = caller()
    await engine().write(lambda work: tokens.withdraw(work.tx, by, token_id))
    return envelope()


@routes.post("/login-links")
@bearer_only  # Otherwise a browser's sign-in could renew itself for ever.
async def login_link() -> Envelope[LoginLink]:
    """Create a link that signs one browser in as the caller."""
    by = caller()
    secret = await engine().write(lambda work: tokens.issue(work.tx, by, "link"))
    return envelope({"url": sign_in_link(request.host_url, secret)})


@routes.get("/people")
async def list_people(after: After = "", limit: Limit | None = None) -> Envelope[list[Member]]:
    """List the people by id. For admins."""
    people = engine().config.people
    return envelope(await read_as_caller(membership.list_people, people, after, limit))


@routes.get("/people/<person_id>")
async def get_person(person_id: str) -> Envelope[Member]:
    """Read one person. For admins."""
    person = await read_as_caller(membership.get_person, engine().config.people, person_id)
    return tagged(envelope(person), membership.editable(person))


@routes.put("/people/<person_id>/role")
async def change_role(person_id: str, body: NewRole, version: IfMatch = None) -> Envelope[Member]:
    """Change a person's role, in their live tokens or on their channel. For admins."""
    person = await write_as_caller(roles.change, person_id, body.role, version)
    return tagged(envelope(person), membership.editable(person))


@routes.put("/people/<person_id>/access")
async def add_person(person_id: str) -> Envelope[None]:
    """Give a person access. For admins."""
    await write_as_caller(pairing.let_in, person_id)
    return envelope()


@routes.delete("/people/<person_id>/access")
async def remove_person(person_id: str, version: IfMatch = None) -> Envelope[Removal]:
    """End someone's access, on each of their accounts. For admins."""
    return envelope({"removed": await write_as_caller(membership.remove, person_id, version)})


@routes.delete("/people/<person_id>")
async def erase_person(person_id: str) -> Envelope[dict[str, int]]:
    """Erase a person's data, and return counts of the deleted records. For admins."""
    return envelope(dict(await engine().erase(person_id, caller())))


@routes.put("/people/<person_id>/link")
async def link_accounts(person_id: str, body: Other) -> Envelope[None]:
    """Link two accounts as one person. For admins."""
    await write_as_caller(membership.link, person_id, body.account)
    return envelope()


@routes.delete("/people/<person_id>/link")
async def unlink_account(person_id: str) -> Envelope[None]:
    """Unlink an account from the person's other accounts. For admins."""
    await write_as_caller(membership.unlink, person_id)
    return envelope()


@routes.post("/link")
async def link_own(body: Code) -> Envelope[Linking]:
    """Link your own accounts. Call it without a code to get one, or with your other account's."""
    if body.code is None:
        return envelope({"code": await write_as_caller(membership.offer_link)})
    other = await write_as_caller(membership.take_link, body.code)
    return envelope({"linked": other.id})


@routes.get("/pairings")
async def list_pairings() -> Envelope[list[schemas.Pairing]]:
    """List the pending pairing requests. For admins."""
    found = await read_as_caller(pairing.waiting)
    return envelope([views.pairing(waiting) for waiting in found])


@routes.post("/pairings/<code>/<any(accept, refuse):choice>")
async def pairing_request(
    code: str, choice: Literal["accept", "refuse"]
) -> Envelope[schemas.Pairing]:
    """Accept or refuse a pairing request. For admins."""
    settled = await write_as_caller(pairing.settle, code, accept=choice == "accept")
    return envelope(views.pairing(settled))
