"""An agent as a program talks to it: five thin views of one stream of events."""

import contextlib
from dataclasses import dataclass

from sayso.runtime.core.errors import NotFound
from sayso.runtime.core.records import Run
from sayso.runtime.core.values import OPERATOR, Person
from sayso.runtime.engine import Engine
from sayso.runtime.queries import lookup
from sayso.runtime.queries.streams import Events
from sayso.runtime.runs.decisions import decide
from sayso.runtime.runs.submissions import Submission
from sayso.runtime.unit_of_work import UnitOfWork


@dataclass(frozen=True, slots=True)
class AgentClient:
    """Each call returns, or its stream ends, when the run has ended or waits for a person."""

    engine: Engine
    agent_id: int
    person: Person = OPERATOR

    async def chat(self, message: str, conversation: str | None = None) -> Run:
        return await self.engine.result(await self._submit(message, conversation))

    async def chat_stream(self, message: str, conversation: str | None = None) -> Events:
        run = await self._submit(message, conversation)
        async with contextlib.aclosing(self.engine.follow(run)) as events:
            async for event in events:
                yield event

    async def execute(self, goal: str, conversation: str | None = None) -> Run:
        """The same as `chat`: each type of agent decides for itself whether to plan."""
        return await self.chat(goal, conversation)

    async def chat_with_replay(self, approval_id: str) -> Run:
        """Approve a call. The stored call runs, without the model being asked for it again."""
        run, _ = await self._approve(approval_id)
        return await self.engine.result(run)

    async def chat_with_replay_stream(self, approval_id: str) -> Events:
        run, seen = await self._approve(approval_id)
        async with contextlib.aclosing(self.engine.follow(run, seen)) as events:
            async for event in events:
                yield event

    async def _submit(self, message: str, conversation: str | None) -> Run:
        submission = Submission(
            sender=self.person, agent=self.agent_id, content=message, conversation=conversation
        )
        return await self.engine.submit_local(submission)

    async def _approve(self, approval_id: str) -> tuple[Run, int]:
        def job(work: UnitOfWork) -> tuple[Run, int]:
            decision = lookup.decision(work.tx, self.person, approval_id)
            session = work.session(decision.session_id)
            if session.agent_id != self.agent_id:
                raise NotFound("This agent made no such request.")
            seen = session.last_event
            decide(work, approval_id, self.person, "approve")
            return work.run(decision.run_id, session.id), seen

        return await self.engine.write(job)
