"""`remember` and `forget`."""

from typing import Annotated

from pydantic import StringConstraints

from sayso.runtime.errors import OverLimit
from sayso.runtime.history import memory
from sayso.runtime.ports.tool import Reading, ToolContext
from sayso.runtime.records import Fact, Run, Step
from sayso.runtime.team import people
from sayso.runtime.tools.stored import StoreTool
from sayso.runtime.tools.typed import Arguments
from sayso.runtime.values import digest
from sayso.runtime.work import Work


class Told(Arguments):
    fact: Annotated[
        str,
        StringConstraints(
            strip_whitespace=True, min_length=1, max_length=memory.MAX_FACT_CHARACTERS
        ),
    ]


class Which(Arguments):
    id: str


class Remember(StoreTool[Told]):
    outside = False

    def __init__(self) -> None:
        about = "Keep one lasting fact about the sender for later conversations."
        super().__init__("remember", about, Told, repeatable=True)

    def inspect(self, arguments: Told, context: ToolContext) -> Reading:
        caution = "This conversation holds outside content, which may have planted this"
        return Reading(
            arguments.model_dump(),
            harmless=not context.exposure.outside,
            caution=caution if context.exposure.outside else None,
        )

    def apply(self, arguments: Told, work: Work, run: Run, step: Step) -> str:
        text, room = (
            work.deps.secrets.mask(" ".join(arguments.fact.split())),
            memory.room(run.address),
        )
        fact = Fact(
            id=digest(run.sender_id, room, text)[:10],
            tenant=run.tenant,
            person_id=run.sender_id,
            room=room,
            text=text,
            created_at=work.now,
        )
        people.lock_quota(work.tx, "facts", run.sender)
        known = memory.recall(work.tx, run.sender, None)
        if all(other.id != fact.id for other in known):
            if len(known) >= memory.MAX_FACTS:
                raise OverLimit(f"{len(known)} facts is the limit. Forget one first.")
            work.tx.facts.add(fact)
        return f"Remembered as {fact.id}."


class Forget(StoreTool[Which]):
    outside = False

    def __init__(self) -> None:
        super().__init__("forget", "Forget a remembered fact.", Which, repeatable=True)

    def apply(self, arguments: Which, work: Work, run: Run, step: Step) -> str:
        return f"Forgot {memory.forget(work.tx, run.sender, run.address, arguments.id)}."
