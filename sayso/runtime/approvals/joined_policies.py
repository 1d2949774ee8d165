"""Joins the policies of a call's parts into one whose approval is valid for every part.

People who are named by their ids are intersected at once. Lists with groups are kept side by side,
because who is in all of them is known only when someone votes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from sayso.runtime.core.records import Escalation, Names, Policy
from sayso.runtime.core.values import ASKER
from sayso.runtime.people import groups


def join(policies: Sequence[Policy]) -> Policy | None:
    """Return the joined policy, or None if it is plain that too few people could meet it.

    A policy that names no approvers leaves the choice to those that do. The asker decides only if
    every policy lets them, or a call to confirm could carry any other call with it.
    """
    if not all(ASKER in policy.approvers for policy in policies):
        policies = [without_asker(policy) for policy in policies]
    lists = _simplified(names for policy in policies for names in policy.lists)
    quorum, escalation = max(policy.quorum for policy in policies), _join_escalations(policies)
    if any(len(names) < quorum and _is_fixed(names) for names in lists) and not (
        escalation and all(lists)
    ):
        return None
    return Policy(
        approvers=lists[0] if lists else (),
        also=lists[1:],
        quorum=quorum,
        self_approval=all(policy.self_approval for policy in policies),
        notify=next((policy.notify for policy in policies if policy.notify), None),
        remind=min((policy.remind for policy in policies if policy.remind), default=None),
        escalation=escalation,
    )


def without_asker(policy: Policy) -> Policy:
    """Return the policy without `ASKER`. If it named nobody else, the admins decide."""
    lists = [tuple(name for name in names if name != ASKER) for names in policy.lists]
    first, *also = [names for names in lists if names] or [()]
    return replace(policy, approvers=first, also=tuple(also))


def only_narrowing(policy: Policy, others: Sequence[Policy]) -> Policy:
    """Return the policy without the parts that, in a join with the others, would add a voter.

    Those are its escalation, and its approvers unless one of the others names approvers too.
    """
    policy = replace(policy, escalation=None, notify=None)
    if any(without_asker(other).lists for other in others):
        return policy
    return replace(policy, approvers=(ASKER,) if ASKER in policy.approvers else (), also=())


def _join_escalations(policies: Sequence[Policy]) -> Escalation | None:
    """After the longest wait, let in those of the further people whom every policy accepts."""
    if not (escalations := [policy.escalation for policy in policies if policy.escalation]):
        return None
    lists = [tuple(dict.fromkeys(name for each in escalations for name in each.to))]
    if named := [policy for policy in policies if policy.lists]:
        for policy in named:
            later = policy.escalation.lists if policy.escalation else ((),)
            lists += [(*first, *second) for first in policy.lists for second in later]
    else:
        lists += [names for each in escalations for names in each.lists]
    to, *also = _simplified(lists)
    after = max(each.after for each in escalations)
    return Escalation(after, to, tuple(also)) if to and all(also) else None


def _simplified(lists: Iterable[Names]) -> tuple[Names, ...]:
    """Return as few lists as possible that the same people are in all of."""
    unique = list(dict.fromkeys(lists))
    if fixed := [names for names in unique if _is_fixed(names)]:
        common = tuple(name for name in fixed[0] if all(name in names for names in fixed))
        unique = [common, *(names for names in unique if not _is_fixed(names))]
    kept: list[Names] = []
    for names in sorted(unique, key=len):
        if not any(set(shorter) <= set(names) for shorter in kept):
            kept.append(names)
    return tuple(kept)


def _is_fixed(names: Names) -> bool:
    return ASKER not in names and not groups.any_among(names)
