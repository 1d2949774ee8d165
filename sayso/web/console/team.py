"""Console pages for people, tokens, grants, and the viewer's memory and account."""

from sayso.runtime.admin import membership, pairing, roles
from sayso.runtime.admin import tokens as issued
from sayso.runtime.approvals import grants as granted
from sayso.runtime.approvals import private_messages
from sayso.runtime.core.values import Json
from sayso.runtime.people import identity
from sayso.runtime.people import memory as remembered
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import listings
from sayso.runtime.runs import connections
from sayso.web.auth import caller, read_as_caller
from sayso.web.console.pages import FETCH_LIMIT, page, rows, rows_after
from sayso.web.http import engine


@page("/people", admins=True)
async def people(cursor: str = "") -> Json:
    viewer, config = caller(), engine().config
    known = config.people

    def details(tx: Tx, person: Json) -> Json:
        return person | {
            "editable": membership.editable(person),
            "why_fixed": roles.why_fixed(tx, viewer, known, person["id"]),
            "names": {one: identity.name_of(tx, viewer.tenant, one) for one in person["linked"]},
            "signs_on": membership.may_sign_on(tx, config, viewer.tenant, person["id"]),
            "erased": membership.is_erased(tx, viewer.tenant, person["id"]),
        }

    def read(tx: Tx) -> Json:
        found = membership.list_people(tx, viewer, known, cursor, FETCH_LIMIT)
        listed = rows([details(tx, person) for person in found], lambda person: person["id"])
        return {"people": listed, "pairings": pairing.waiting(tx, viewer)}

    return await engine().read(read) | {"channels": list(known.rosters) if viewer.hosts else []}


@page("/tokens", admins=True)
async def tokens(cursor: str = "") -> Json:
    found = await read_as_caller(issued.list_tokens)
    listed = rows_after(found, lambda token: f"{token.person_id} {token.id}", cursor)
    return {"tokens": listed, "agent_names": await read_as_caller(listings.all_agent_names)}


@page("/grants")
async def grants(cursor: str = "") -> Json:
    found = await read_as_caller(granted.list_grants)
    return {"grants": rows_after(found, lambda grant: f"{grant.tool} {grant.id}", cursor)}


@page("/memory")
async def memory() -> Json:
    return {"facts": await read_as_caller(remembered.visible_facts, None)}


@page("/account")
async def account() -> Json:
    config = engine().config
    return {
        "connections": await read_as_caller(connections.list_for, config),
        "messages": await read_as_caller(private_messages.kept_for, config.cipher),
    }
