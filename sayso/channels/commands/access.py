"""The commands about access and spending: `/usage`, `/grants`, `/link`, `/people`, `/whoami`."""

import re

import orjson

from sayso.channels.commands.command import Command
from sayso.runtime.admin import membership, pairing, tokens
from sayso.runtime.approvals import grants
from sayso.runtime.approvals.cards import escape
from sayso.runtime.chats import members
from sayso.runtime.core.errors import Conflict, Invalid
from sayso.runtime.core.i18n import Text, tr
from sayso.runtime.core.records import Grant
from sayso.runtime.core.values import Json
from sayso.runtime.models.projection import clip
from sayso.runtime.people import identity
from sayso.runtime.runs import budget
from sayso.runtime.runs.submissions import chosen_agent
from sayso.runtime.unit_of_work import UnitOfWork

MAX_LINES = 50


def usage(work: UnitOfWork, command: Command) -> str:
    agent = chosen_agent(work, command.submission)
    match _words(command):
        case ["extend", account]:
            budget.extend_for(work, command.sender, _person_id(command, account), agent)
            return tr("Extended by half of the daily limit, for today.")
        case [_, *_]:
            raise Invalid("Use /usage or, as an admin, /usage extend ID.")
    budgets = budget.budgets(work, command.sender, agent)
    names = (tr("You"), tr("The agent {name}", name=escape(agent.name)), tr("Everyone"))
    priced = bool(work.config.models.prices)
    lines = [
        f"- {name}: {_describe_usage(budget.view(work, allowance), priced=priced)}"
        for name, allowance in zip(names, budgets, strict=True)
    ]
    return "\n".join([tr("Used today, until 00:00 UTC:"), "", *lines])


def _describe_usage(view: Json, *, priced: bool) -> str:
    tokens, cost = f"{view['tokens']:,}", f"{view['cost']:,.2f}"
    tokens += tr(" of {limit}", limit=f"{view['maxTokens']:,}") if view["maxTokens"] else ""
    cost += tr(" of {limit}", limit=f"{view['maxCost']:,.2f}") if view["maxCost"] else ""
    text = tr("{count} tokens", count=tokens)
    return text + tr(", {cost} in cost", cost=cost) if priced else text


def standing_grants(work: UnitOfWork, command: Command) -> str:
    match _words(command):
        case ["revoke" | "delete", grant_id]:
            grants.revoke(work, command.sender, grant_id)
            return tr("Revoked. That call will ask again.")
        case [_, *_]:
            raise Invalid("Use /grants or /grants revoke ID.")
    _require_private(command)
    lines = [_describe_grant(grant) for grant in grants.list_grants(work.tx, command.sender)]
    return (
        _listing(lines, tr("`/grants revoke ID` ends one."))
        if lines
        else tr("There are no grants.")
    )


def _describe_grant(grant: Grant) -> str:
    if grant.scope == "task":
        covered = tr("for one task: every call that can change only the workspace")
        return f"- `{grant.id}` {escape(grant.person_id)}, {covered}"
    scopes = {
        "always": tr("always"),
        "session": tr("in one session"),
        "schedule": tr("in one schedule"),
    }
    call = escape(f"{grant.tool} {clip(orjson.dumps(grant.arguments).decode(), 200)}")
    return f"- `{grant.id}` {escape(grant.person_id)}, {scopes[grant.scope]}: {call}"


def link(work: UnitOfWork, command: Command) -> str:
    if command.arguments and not command.address.private:
        members.revoke_link_code(work.tx, tokens.hash_secret(command.arguments.strip("` ").lower()))
        return tr("Others can read this, so that code is void. Start again in a direct message.")
    _require_private(command)
    if command.arguments:
        other = membership.take_link(work, command.sender, command.arguments)
        return tr(
            "Linked with {name}, `{id}`. "
            "Both accounts now share memory and budget, and count once in a quorum.",
            name=escape(other.name),
            id=other.id,
        )
    code = membership.offer_link(work, command.sender)
    return tr(
        "Within 10 minutes, send me `!link {code}` in a direct message from your other account. "
        "Give this code to nobody: whoever uses it shares what I remember about you.",
        code=code,
    )


def people(work: UnitOfWork, command: Command) -> str:
    sender = command.sender
    membership.require_admin(sender)
    match _words(command):
        case ["add", account]:
            pairing.let_in(work, sender, _person_id(command, account))
            return tr("They can chat now.")
        case ["remove", account]:
            ids = membership.remove(work, sender, _person_id(command, account))
            return tr(
                "Removed {ids}, with their runs, votes, grants and schedules.",
                ids=escape(", ".join(ids)),
            )
        case ["unlink", account]:
            membership.unlink(work, sender, _person_id(command, account))
            return tr("That account now stands alone.")
        case [_, *_]:
            raise Invalid("Use /people, or /people with add, remove or unlink and an id.")
    _require_private(command)
    lines = [
        f"- `{member['id']}` {tr(member['role'])}"
        + "".join(tr(", also `{id}`", id=other) for other in member["linked"])
        for member in membership.list_people(work.tx, sender, work.people)
    ]
    lines += [
        tr("- `{id}` asks to be let in", id=request.person_id)
        for request in pairing.waiting(work.tx, sender)
    ]
    return _listing(
        lines, tr("`/people add ID`, `/people remove ID` and `/people unlink ID` change it.")
    )


def whoami(work: UnitOfWork, command: Command) -> str:
    sender = command.sender
    text = tr("You are {name}, `{id}`.", name=escape(sender.name), id=sender.id)
    if sender.role == "admin":
        text += tr(" You are an admin, and may decide requests.")
    else:
        text += tr(" You are a member, and may chat.")
    others = identity.accounts(work.tx, sender.tenant, sender.id)[1:]
    if others and command.address.private:
        text += tr(" You are also {ids}.", ids=escape(", ".join(others)))
    if not (address := command.address).private:
        text += tr(" This chat is `{id}`.", id=f"{address.channel}:{address.chat}")
    return text


def _words(command: Command) -> list[str]:
    """Split the arguments. The first word is put in lower case, and ids keep their case."""
    words = [word.strip("`") for word in command.arguments.split()]
    return [word.lower() for word in words[:1]] + words[1:]


def _person_id(command: Command, typed: str) -> str:
    """Return the person id for what was typed. A bare user id is on the sender's channel."""
    return typed if re.match(r"[\w-]+:", typed) else f"{command.sender.channel}:{typed}"


def _require_private(command: Command) -> None:
    if not command.address.private:
        raise Conflict(
            Text(
                "Send /{command} in a direct message, where nobody else can read it.",
                command=command.name,
            )
        )


def _listing(lines: list[str], hint: str) -> str:
    hidden = len(lines) - MAX_LINES
    more = [tr("- and {count} earlier ones", count=hidden)] if hidden > 0 else []
    return "\n".join([*more, *lines[-MAX_LINES:], "", hint])
