"""The daily allowance of tokens, which bounds what any one person can make us spend."""

from sayso.runtime.errors import OverLimit
from sayso.runtime.records import Spending
from sayso.runtime.values import Json, Person
from sayso.runtime.work import Work

DAY = 86_400


def check(work: Work, person: Person) -> None:
    if (limit := work.deps.limits.daily_tokens_per_user) is None:
        return
    spent = work.tx.spending.get(**_today(work, person))
    if spent and spent.tokens >= limit:
        raise OverLimit(
            f"{person.name} has used today's {limit:,} tokens (daily_tokens_per_user). "
            "The allowance resets at 00:00 UTC."
        )


def spend(work: Work, person: Person, tokens: int) -> None:
    if not tokens:
        return
    today = _today(work, person)
    if spent := work.tx.spending.lock(**today):
        work.tx.spending.update(today, tokens=spent.tokens + tokens)
    else:
        work.tx.spending.add(Spending(**today, tokens=tokens))


def _today(work: Work, person: Person) -> Json:
    return {"tenant": person.tenant, "person_id": person.id, "day": int(work.now // DAY)}
