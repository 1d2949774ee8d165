"""Who may chat, do and spend what: `/usage`, `/grants`, `/link`, `/people` and `/whoami`."""

import orjson

from sayso.channels.commands.command import Command
from sayso.runtime.admin import membership, pairing, tokens
from sayso.runtime.approvals import grants
from sayso.runtime.approvals.cards import escape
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
    agent = chosen_agent(work, command.message)
    match _words(command):
        case ["extend", whose]:
            budget.extend_for(work, command.by, _account(command, whose), agent)
            return tr("Extended by half of the daily limit, for today.")
        case [_, *_]:
            raise Invalid("Use /usage or, as an admin, /usage extend ID.")
    these = budget.budgets(work, command.by, agent)
    names = (tr("You"), tr("The agent {name}", name=escape(agent.name)), tr("Everyone"))
    lines = [
        f"- {name}: {_spent(budget.view(work, one), priced=bool(work.config.models.prices))}"
        for name, one in zip(names, these, strict=True)
    ]
    return "\n".join([tr("Used today, until 00:00 UTC:"), "", *lines])


def _spent(view: Json, *, priced: bool) -> str:
    tokens, cost = f"{view['tokens']:,}", f"{view['cost']:,.2f}"
    tokens += tr(" of {limit}", limit=f"{view['maxTokens']:,}") if view["maxTokens"] else ""
    cost += tr(" of {limit}", limit=f"{view['maxCost']:,.2f}") if view["maxCost"] else ""
    return tr("{count} tokens", count=tokens) + tr(", {cost} in cost", cost=cost) * priced


def standing_grants(work: UnitOfWork, command: Command) -> str:
    match _words(command):
        case ["revoke" | "delete", which]:
            grants.revoke(work, command.by, which)
            return tr("Revoked. That call will ask again.")
        case [_, *_]:
            raise Invalid("Use /grants or /grants revoke ID.")
    _in_private(command)
    lines = [_grant(grant) for grant in grants.listed(work.tx, command.by)]
    return (
        _listing(lines, tr("`/grants revoke ID` ends one."))
        if lines
        else tr("There are no grants.")
    )


def _grant(grant: Grant) -> str:
    lasts = {
        "always": tr("always"),
        "session": tr("in one session"),
        "schedule": tr("in one schedule"),
    }
    call = escape(f"{grant.tool} {clip(orjson.dumps(grant.arguments).decode(), 200)}")
    return f"- `{grant.id}` {escape(grant.person_id)}, {lasts[grant.scope]}: {call}"


def link(work: UnitOfWork, command: Command) -> str:
    if command.rest and not command.address.private:
        work.tx.tokens.delete(kind="join", hash=tokens.hashed(command.rest.strip("` ").lower()))
        return tr("Others can read this, so that code is void. Start again in a direct message.")
    _in_private(command)
    if command.rest:
        other = membership.take_link(work, command.by, command.rest)
        return tr(
            "Linked with {name}, `{id}`. "
            "Both accounts now share memory and budget, and count once in a quorum.",
            name=escape(other.name),
            id=other.id,
        )
    code = membership.offer_link(work, command.by)
    return tr(
        "Within 10 minutes, send me `!link {code}` in a direct message from your other account. "
        "Give this code to nobody: whoever uses it shares what I remember about you.",
        code=code,
    )


def roster(work: UnitOfWork, command: Command) -> str:
    by = command.by
    membership.require_admin(by)
    match _words(command):
        case ["add", whom]:
            pairing.let_in(work, by, _account(command, whom))
            return tr("They can chat now.")
        case ["remove", whom]:
            ids = membership.remove(work, by, _account(command, whom))
            return tr(
                "Removed {ids}, with their runs, votes, grants and schedules.",
                ids=escape(", ".join(ids)),
            )
        case ["unlink", whom]:
            membership.unlink(work, by, _account(command, whom))
            return tr("That account now stands alone.")
        case [_, *_]:
            raise Invalid("Use /people, or /people with add, remove or unlink and an id.")
    _in_private(command)
    lines = [
        f"- `{one['id']}` {tr(one['role'])}"
        + "".join(tr(", also `{id}`", id=other) for other in one["linked"])
        for one in membership.listed(work.tx, by, work.people)
    ]
    lines += [
        tr("- `{id}` asks to be let in", id=p.person_id) for p in pairing.waiting(work.tx, by)
    ]
    return _listing(
        lines, tr("`/people add ID`, `/people remove ID` and `/people unlink ID` change it.")
    )


def whoami(work: UnitOfWork, command: Command) -> str:
    by = command.by
    text = tr("You are {name}, `{id}`.", name=escape(by.name), id=by.id)
    if by.role == "admin":
        text += tr(" You are an admin, and may decide requests.")
    else:
        text += tr(" You are a member, and may chat.")
    others = identity.accounts(work.tx, by.tenant, by.id)[1:]
    if others and command.address.private:
        text += tr(" You are also {ids}.", ids=escape(", ".join(others)))
    return text


def _words(command: Command) -> list[str]:
    """The first in lower case, and ids as they were typed."""
    words = [word.strip("`") for word in command.rest.split()]
    return [word.lower() for word in words[:1]] + words[1:]


def _account(command: Command, typed: str) -> str:
    return typed if ":" in typed else f"{command.by.channel}:{typed}"


def _in_private(command: Command) -> None:
    if not command.address.private:
        raise Conflict(
            Text(
                "Send /{command} in a direct message, where nobody else can read it.",
                command=command.name,
            )
        )


def _listing(lines: list[str], hint: str) -> str:
    hidden = len(lines) - MAX_LINES
    more = [tr("- and {count} earlier ones", count=hidden)] * (hidden > 0)
    return "\n".join([*more, *lines[-MAX_LINES:], "", hint])
