"""Replaces a request for a tool call with one for the same call with edited arguments.

An edit takes three steps, because judging a call reads files, and a transaction must not wait:

1. `load` checks the editor's right, and reads the waiting run.
2. `review` judges the new call as a worker would, which gives it its own summary, diff and pins.
3. `store` checks again that the request is open, and replaces it in one transaction.

Only the last step changes anything. So a refusal or a crash leaves the request as it was, and a
vote, an expiry or another edit that comes first makes the edit fail.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from sayso.runtime.approvals import edit_fields, joined_policies
from sayso.runtime.approvals.edit_fields import EditField
from sayso.runtime.approvals.guard import Verdict, strictest
from sayso.runtime.core.errors import Conflict, Forbidden, Invalid
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.json_checks import deeper_than
from sayso.runtime.core.records import Decision, Edit, Outcome, Policy, Step
from sayso.runtime.core.secrets import MASK
from sayso.runtime.core.values import ASKER, Json, Person, digest
from sayso.runtime.execution import admission, permission
from sayso.runtime.execution.claim import load_waiting
from sayso.runtime.execution.turn import Claim, Services, Turn
from sayso.runtime.ports.tool import ToolError
from sayso.runtime.runs import decisions
from sayso.runtime.runs.decisions import Question
from sayso.runtime.unit_of_work import UnitOfWork

MAX_DEPTH = 32


@dataclass(frozen=True, slots=True)
class Editable:
    """An open request, as it was read for a person who may edit it."""

    editor: Person
    decision: Decision
    claim: Claim
    step: Step
    fields: list[EditField]  # Their secrets are masked, as on the card.
    default_approvers: tuple[str, ...]  # The people who decide if a rule names nobody.

    def with_texts(self, texts: Mapping[str, str]) -> Json:
        """Return the call's arguments after these changes to its fields."""
        assert self.decision.call
        return edit_fields.with_texts(self.decision.call.arguments, self.fields, texts)


def load(work: UnitOfWork, decision_id: str, by: Person) -> Editable:
    """Read a request for editing. Raises `Refused` if this person cannot edit it now."""
    run, decision, step = decisions.lock_for_edit(work, decision_id, by)
    claim = load_waiting(work, run)
    if (tool := claim.tools.get(step.call.tool)) is None:
        why = Text(
            "The tool {tool} is not available now, so no edit can be checked.", tool=step.call.tool
        )
        raise Conflict(why)
    assert decision.call
    fields = edit_fields.fields_of(decision.call.arguments, tool.spec.parameters)
    deciders = work.people.deciders(work.tx, run.tenant, run.sender.channel)
    return Editable(by, decision, claim, step, fields, tuple(sorted(deciders)))


async def review(services: Services, request: Editable, arguments: Json) -> Question:
    """Return the question to ask about the edited call. Raises `Refused` with what is wrong."""
    turn, old = Turn(services, request.claim, dict, is_working=False), request.step
    _check_arguments(turn, arguments)
    if not (changed := changed_names(old.call.arguments, arguments)):
        raise Invalid("This edit changes nothing.")
    step = turn.journal[old.call.id] = turn.step_for(replace(old.call, arguments=arguments))
    await admission.check(turn, step.call.id)  # This opens the workspace, to resolve paths in it.
    editors = (*(old.edit.editors if old.edit else ()), request.editor)
    own, policy = _own_verdict(turn, step, editors), request.decision.policy
    if own.action == "ask":
        policy = _join_policies(request, own.policy, _policies_of_new_parts(turn, old, step))
    edit = Edit(editors, request.decision.id, changed, policy)
    turn.journal[step.call.id] = replace(step, edit=edit)
    checked = await admission.check(turn, step.call.id)
    if isinstance(checked, Question):
        checked = await admission.admit(turn, step.call.id, checked)
    if isinstance(checked, Outcome):
        raise Invalid(_tools_refusal(turn, checked.text), field="arguments")
    assert isinstance(checked, Question)  # Nothing allows an edited call without its card.
    # A grant under this policy would never be used, so the card offers none.
    is_grant_useless = own.action == "ask" and not policy.satisfies(own.policy)
    return replace(checked, once=checked.once or is_grant_useless)


def store(work: UnitOfWork, request: Editable, question: Question) -> Decision:
    """Replace the request with one that asks this question, and return the new request."""
    run, replaced, _ = decisions.lock_for_edit(work, request.decision.id, request.editor)
    step, checkpoint = question.step, run.checkpoint
    assert step and step.edit and checkpoint
    journal = tuple(step if s.call.id == step.call.id else s for s in checkpoint.journal)
    work.change(run, checkpoint=replace(checkpoint, journal=journal))
    return decisions.ask_instead(work, run, question, replaced)


def changed_names(before: Json, after: Json) -> tuple[str, ...]:
    """Return the arguments that were added, removed or changed. `1` and `true` differ."""
    return tuple(
        name
        for name in after | before
        if digest(name in before, before.get(name)) != digest(name in after, after.get(name))
    )


def _check_arguments(turn: Turn, arguments: Json) -> None:
    """Refuse arguments that a card could not show exactly as they would run."""
    if deeper_than(arguments, MAX_DEPTH):
        raise Invalid("The arguments are nested too deeply.", field="arguments")
    for name, value in arguments.items():
        # Filling a mask with its secret again would let an editor send the secret elsewhere.
        if any(MASK in turn.mask(text) for text in _texts_in({name: value})):
            why = Text(
                "{name} holds a secret, or the [secret] that stands for one, which an edited call "
                "may not. Take it out, or deny the call with a reason.",
                name=turn.mask(name)[:100],
            )
            raise Invalid(why, field=name)


def _texts_in(value: object) -> list[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return [text for item in value for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []


def _own_verdict(turn: Turn, step: Step, editors: tuple[Person, ...]) -> Verdict:
    """Judge the call as if the model had made it, unless it is denied for someone involved."""
    try:
        verdicts = [(p, permission.verdict_for(turn, step, p)) for p in (turn.run.sender, *editors)]
    except ToolError as error:
        raise Invalid(_tools_refusal(turn, str(error)), field="arguments") from None
    for person, verdict in verdicts:
        _check_not_denied(verdict, person)
    return verdicts[0][1]


def _policies_of_new_parts(turn: Turn, old: Step, new: Step) -> list[Policy]:
    """Return the policy that each command which the editor wrote would have as a call of its own.

    A rule for `kubectl *` also gives its approvers `kubectl get pods; rm x`. That is safe only
    while someone else writes the command that they approve.
    """
    try:
        verdicts = permission.verdicts_on_new_parts(turn, old, new)
    except ToolError as error:
        raise Invalid(_tools_refusal(turn, str(error)), field="arguments") from None
    for verdict in verdicts:
        _check_not_denied(verdict, turn.run.sender)
    return [verdict.policy for verdict in verdicts if verdict.action == "ask"]


def _check_not_denied(verdict: Verdict, person: Person) -> None:
    if verdict.action == "deny":
        raise Forbidden(
            Text("That call is denied for {name}. {why}.", name=person.name, why=verdict.reason)
        )


def _tools_refusal(turn: Turn, reason: str) -> Text:
    """Reword a tool's error, which was written for a model, for the editor."""
    reason = turn.mask(reason).removesuffix(" The call did not run.")
    return Text("That call cannot work. {why}", why=reason[:1000])


def _join_policies(request: Editable, own: Policy, of_parts: list[Policy]) -> Policy:
    """Return a policy that meets the replaced request's, the new call's and those of its parts."""
    old, new = request.decision.policy, [own, *of_parts]
    policies = [old, *new]
    differ = len({(policy.lists, policy.escalation) for policy in policies}) > 1
    if differ and not all(ASKER in policy.approvers for policy in policies):
        # Naming nobody means the admins. Otherwise, the approver of one kind of command could edit
        # it into any other command, and approve that.
        old = replace(old, approvers=old.approvers or request.default_approvers)
        policies = [old, *(_spelled_out(request, policy) for policy in new)]
    joined = strictest([Verdict("ask", "", policy) for policy in policies])
    if joined.action == "deny":
        raise Invalid(
            "That call needs other approvers than this request, and too few people may decide "
            "both. Deny this request with a reason instead."
        )
    return replace(joined.policy, notify=own.notify or request.decision.policy.notify)


def _spelled_out(request: Editable, policy: Policy) -> Policy:
    """Name a policy's people, so that joining it does not leave the choice to another policy."""
    others = joined_policies.without_asker(policy)
    asker = (request.decision.asker.id,) if ASKER in policy.approvers else ()
    approvers = (*(others.approvers or request.default_approvers), *asker)
    return replace(others, approvers=tuple(dict.fromkeys(approvers)))
