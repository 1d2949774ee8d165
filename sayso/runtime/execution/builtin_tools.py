"""The built-in tools that use the engine's own state: `remember`, `forget` and `ask_user`."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field, StringConstraints

from sayso.runtime.approvals.cards import MAX_CHOICES
from sayso.runtime.core.errors import OverLimit
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Fact, Run, Step
from sayso.runtime.core.values import Address, digest
from sayso.runtime.people import identity, memory
from sayso.runtime.ports.tool import CallInfo, ToolContext, ToolError, ToolSpec
from sayso.runtime.runs.store_tool import StoreTool
from sayso.runtime.tools.typed import Arguments, TypedTool
from sayso.runtime.unit_of_work import UnitOfWork


class RememberArguments(Arguments):
    fact: Annotated[
        str,
        StringConstraints(
            strip_whitespace=True, min_length=1, max_length=memory.MAX_FACT_CHARACTERS
        ),
    ]
    for_group: bool = False


class ForgetArguments(Arguments):
    id: str


class Remember(StoreTool[RememberArguments]):
    outside = False

    def __init__(self) -> None:
        description = "Keep a lasting fact about the sender, or one for_group: for everyone here."
        super().__init__("remember", description, RememberArguments, repeatable=True)
        only_fact = {"properties": {"fact": self.spec.parameters["properties"]["fact"]}}
        self._personal_spec = replace(
            self.spec,
            description="Keep a lasting fact about the sender.",
            parameters=self.spec.parameters | only_fact,
        )

    def spec_at(self, address: Address | None) -> ToolSpec:
        return self.spec if memory.room(address) else self._personal_spec

    def inspect(self, arguments: RememberArguments, context: ToolContext) -> CallInfo:
        caution = "This conversation holds outside content, which may have planted this"
        info = CallInfo(
            arguments.model_dump(),
            harmless=not context.exposure.outside,
            caution=caution if context.exposure.outside else None,
        )
        if not arguments.for_group:
            return info
        if not memory.room(context.address):
            raise ToolError("This is not a group chat. A group's fact must be given in that group.")
        # The fact will be part of other people's turns, which may have more rights.
        return replace(
            info,
            harmless=info.harmless and context.person.role == "admin",
            summary=Text("Remember a fact for everyone in the chat."),
        )

    def apply(self, arguments: RememberArguments, work: UnitOfWork, run: Run, step: Step) -> str:
        text = work.secrets.mask(" ".join(arguments.fact.split()))
        room = memory.room(run.address)
        group = room if arguments.for_group else None
        fact = Fact(
            id=digest(group or run.sender_id, room, text)[:10],
            tenant=run.tenant,
            person_id=group or run.sender_id,
            room=room,
            added_by=run.sender_id if group else None,
            text=text,
            created_at=work.now,
        )
        if group:
            work.tx.lock(f"facts/{run.tenant}/{group}")
            known = memory.group_facts(work.tx, run.tenant, run.address)
        else:
            identity.lock_quota(work.tx, "facts", run.sender)
            known = memory.visible_facts(work.tx, run.sender, None)
        if all(other.id != fact.id for other in known):
            if len(known) >= memory.MAX_FACTS:
                raise OverLimit(
                    Text("{limit} facts is the limit. Forget one first.", limit=len(known))
                )
            work.tx.facts.add(fact)
        return f"Remembered as {fact.id}."


class Forget(StoreTool[ForgetArguments]):
    outside = False

    def __init__(self) -> None:
        super().__init__("forget", "Forget a remembered fact.", ForgetArguments, repeatable=True)

    def apply(self, arguments: ForgetArguments, work: UnitOfWork, run: Run, step: Step) -> str:
        return f"Forgot {memory.forget(work.tx, run.sender, run.address, arguments.id)}."


ShortText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]


class AskArguments(Arguments):
    question: ShortText
    choices: list[ShortText] | None = Field(None, max_length=MAX_CHOICES)


class AskUser(TypedTool[AskArguments]):
    """Suspends the run on a decision. The person's answer becomes the call's result."""

    outside = False

    def __init__(self) -> None:
        description = "Ask the user for what you need. They pick a choice or type an answer."
        super().__init__("ask_user", description, AskArguments, read_only=True)

    async def call(self, arguments: AskArguments, context: ToolContext) -> str:
        raise ToolError("Only the engine can ask.")  # `run_calls` turns it into a decision instead.
