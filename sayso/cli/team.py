"""`sayso token`, `sayso people`, `sayso pair` and `sayso grants`."""

import sys
from typing import Annotated, Literal

import typer

from sayso.cli.command import AsJson, Config, call_gateway, transaction
from sayso.cli.output import say, say_json, tabulate

token = typer.Typer(help="Make, list and revoke API tokens.", no_args_is_help=True)
people = typer.Typer(
    help="List, add, remove and link people, and change their roles.", no_args_is_help=True
)
grants = typer.Typer(help="List and revoke calls that need no approval.", no_args_is_help=True)

Who = Annotated[str, typer.Argument(help="As /whoami shows it, such as telegram:4711.")]
Id = Annotated[str, typer.Argument(metavar="ID", help="As `list` shows it.")]
Tenant = Annotated[str, typer.Option(help="Chat channels are in the tenant `default`.")]


@token.command("create")
def create_token(
    user: Annotated[str, typer.Argument(help="Rules name this person as web:USER.")],
    role: Annotated[
        Literal["member", "approver", "admin"], typer.Option(case_sensitive=False)
    ] = "member",
    tenant: Tenant = "default",
    expires: Annotated[str | None, typer.Option(help="Such as 30d. Default: never.")] = None,
    agent: Annotated[
        list[str] | None, typer.Option(help="Limit it to this agent, by name or id. Repeatable.")
    ] = None,
    config: Config = None,
) -> None:
    """Print a new token. Only its hash is stored, so it cannot be shown again."""
    from sayso.config.fields import duration
    from sayso.runtime.admin import tokens
    from sayso.runtime.core.values import OPERATOR
    from sayso.runtime.queries import overview

    try:
        seconds = None if expires is None else duration(expires)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--expires") from None
    with transaction(config, write=True) as tx:
        is_new = tenant not in overview.tenants(tx, OPERATOR)
        secret, created = tokens.create(tx, OPERATOR, user, tenant, role, seconds, agent or None)
    if is_new:
        print(f"There was no tenant {tenant}, so this token creates it.", file=sys.stderr)
    print(f"Token {created.id}, for {created.person_id}, {role} in {tenant}:", file=sys.stderr)
    say(secret)


@token.command("list")
def list_tokens(as_json: AsJson = False, config: Config = None) -> None:
    """List the tokens of every tenant."""
    from sayso.runtime.admin import tokens
    from sayso.runtime.core import views
    from sayso.runtime.core.values import OPERATOR

    with transaction(config, write=False) as tx:
        rows = [views.token(record) for record in tokens.list_tokens(tx, OPERATOR)]
        tabulate(rows, "No tokens.", as_json)


@token.command("revoke")
def revoke_token(token_id: Id, config: Config = None) -> None:
    """Revoke a token, at once."""
    from sayso.runtime.admin import tokens
    from sayso.runtime.core.values import OPERATOR

    with transaction(config, write=True) as tx:
        tokens.withdraw(tx, OPERATOR, token_id)
    say("Revoked.")


def pair(
    code: Annotated[str | None, typer.Argument(help="Without it, list the open codes.")] = None,
    refuse: Annotated[bool, typer.Option("--refuse", help="Turn them down instead.")] = False,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Let in a stranger who has a pairing code."""
    if code is None:
        tabulate(call_gateway(config, "GET", "pairings"), "Nobody is asking to be let in.", as_json)
        return
    settled = call_gateway(config, "POST", "pairings", code, "refuse" if refuse else "accept")
    if as_json:
        say_json(settled)
    else:
        say(f"{settled['person']} is {'refused' if refuse else 'let in'}.")


@people.command("list")
def list_people(tenant: Tenant = "default", as_json: AsJson = False, config: Config = None) -> None:
    """List the people who have access, or whose access was removed."""
    tabulate(call_gateway(config, "GET", "people", tenant=tenant), "Nobody yet.", as_json)


@people.command()
def add(person: Who, config: Config = None) -> None:
    """Let someone chat, also after a removal."""
    call_gateway(config, "PUT", "people", person, "access")
    say(f"{person} can chat.")


@people.command()
def remove(person: Who, tenant: Tenant = "default", config: Config = None) -> None:
    """End someone's access. Their runs, open votes, grants, tokens and schedules end with it."""
    done = call_gateway(config, "DELETE", "people", person, "access", tenant=tenant)
    say(f"Removed {', '.join(done['removed'])}.")


@people.command("role")
def change_role(
    person: Who,
    role: Literal["member", "approver", "admin"],
    tenant: Tenant = "default",
    config: Config = None,
) -> None:
    """Change someone's role, at once."""
    call_gateway(config, "PUT", "people", person, "role", body={"role": role}, tenant=tenant)
    say(f"{person} now has the role {role}.")


@people.command()
def link(person: Who, other: Who, tenant: Tenant = "default", config: Config = None) -> None:
    """Declare that two accounts are one person."""
    call_gateway(config, "PUT", "people", person, "link", body={"account": other}, tenant=tenant)
    say("Linked.")


@people.command()
def unlink(person: Who, tenant: Tenant = "default", config: Config = None) -> None:
    """Unlink an account from the person's other accounts."""
    call_gateway(config, "DELETE", "people", person, "link", tenant=tenant)
    say("Unlinked.")


@grants.command("list")
def list_grants(tenant: Tenant = "default", as_json: AsJson = False, config: Config = None) -> None:
    """List the grants."""
    columns = ("id", "person", "scope", "givenBy", "tool", "arguments")
    found = call_gateway(config, "GET", "grants", tenant=tenant)
    brief = [{name: grant[name] for name in columns} for grant in found]
    tabulate(found if as_json else brief, "No grants.", as_json)


@grants.command("revoke")
def revoke_grant(grant_id: Id, tenant: Tenant = "default", config: Config = None) -> None:
    """Revoke a grant, at once."""
    call_gateway(config, "DELETE", "grants", grant_id, tenant=tenant)
    say("Revoked.")
