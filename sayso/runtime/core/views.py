"""Converts records to the JSON that clients see in events and over HTTP.

These shapes are public.
"""

import math

from sayso.runtime.core import call_words
from sayso.runtime.core.records import (
    Agent,
    Decision,
    Event,
    Fact,
    Grant,
    Pairing,
    Plan,
    Run,
    Session,
    Token,
)
from sayso.runtime.core.states import ENDED, Status
from sayso.runtime.core.values import ChangedFiles, Json, Usage, as_written, iso_time

PRIVATE = "private"  # The key of an event's data that is never sent to clients.


def usage(counts: Usage) -> Json:
    return {
        "promptTokens": counts.prompt_tokens,
        "completionTokens": counts.completion_tokens,
        "cachedTokens": counts.cached_tokens,
        "cost": round(counts.cost, 6),
    }


def plan(run: Run, plan: Plan) -> Json:
    steps = [
        {"index": n, "description": s.description, "status": s.status, "result": s.result}
        for n, s in enumerate(plan.steps)
    ]
    about = {"planId": plan.id, "runId": run.id, "sessionId": run.session_id, "goal": run.content}
    return about | {"status": _plan_status(run, plan), "steps": steps}


def _plan_status(run: Run, plan: Plan) -> str:
    found = {step.status for step in plan.steps}
    if found == {"completed"}:
        return "completed"
    if run.status not in ENDED:
        return "pending" if found == {"pending"} else "running"
    is_declined = run.status == Status.COMPLETED and found == {"pending"}
    return "cancelled" if is_declined or run.status == Status.CANCELLED else "failed"


def run(run: Run) -> Json:
    return {
        "runId": run.id,
        "sessionId": run.session_id,
        "messageId": run.message_id,
        "clientMessageId": run.client_message_id,
        "turnId": run.turn_id,
        "traceId": run.trace_id,
        "runVersion": run.run_version,
        "status": run.status.value,
        "pauseReason": run.pause_reason,
        "finishReason": run.finish_reason and run.finish_reason.value,
        "content": run.answer,
        "error": run.error,
        "usage": usage(run.usage),
        "approvalId": run.decision_id,
        "plan": plan(run, run.plan) if run.plan else None,
        "thinking": run.thinking,
        "files": files(run),
        "changed": changed(run.changed or ChangedFiles()),
        "notices": run.notices,
        "scheduleId": run.schedule_id,
    }


def changed(files: ChangedFiles) -> Json:
    return {"paths": files.paths, "count": files.count, "applied": files.applied}


def files(run: Run) -> list[Json]:
    return [
        {"name": file.name, "mediaType": file.media_type, "size": file.size}
        | {"url": f"/api/v1/runs/{run.id}/files/{number}"}
        for number, file in enumerate(run.files)
    ]


def attachments(run: Run) -> list[Json]:
    """Describe the files that came with a run's message. A file that was not kept has no `url`."""
    return [
        {"name": str(file.get("name", "")), "mediaType": file.get("mediaType")}
        | {"size": file.get("size")}
        | {"url": f"/api/v1/runs/{run.id}/attachments/{number}" if "key" in file else None}
        for number, file in enumerate(run.attachments)
    ]


def fact(fact: Fact) -> Json:
    return {
        "id": fact.id,
        "fact": fact.text,
        "group": fact.room,
        "createdAt": iso_time(fact.created_at),
    }


def decision(decision: Decision) -> Json:
    call = decision.call
    return {
        "approvalId": decision.id,
        "runId": decision.run_id,
        "sessionId": decision.session_id,
        "kind": decision.kind,
        "service": decision.service,
        "callId": call and call.id,
        "tool": call and call.tool,
        "arguments": call and call.arguments,
        "summary": call_words.summary_of(decision),
        "diff": decision.diff,
        "reason": decision.reason,
        "askedBy": decision.asker.id,
        "editedBy": [person.id for person in decision.edit.editors] if decision.edit else [],
        "replaces": decision.edit and decision.edit.replaces,
        "replacedBy": decision.replaced_by,
        "status": decision.status,
        "votes": [
            {"by": v.person_id, "name": v.name, "choice": v.choice, "reason": v.reason}
            | {"grant": v.grant}
            for v in decision.votes
        ],
        "approvers": [as_written(name) for name in decision.policy.approvers],
        "escalation": _escalation(decision),
        "quorum": decision.policy.quorum,
        "offers": decision.offers,
        "warnings": decision.warnings,
        "tenant": decision.tenant,
        "expiresAt": iso_time(decision.expires_at),
    }


def _escalation(decision: Decision) -> Json | None:
    escalation, at = decision.policy.escalation, decision.escalated_at or decision.escalate_at
    if not (escalation and at):
        return None
    to = [as_written(name) for name in escalation.to]
    return {"to": to, "at": iso_time(at), "happened": decision.escalated_at is not None}


def grant(grant: Grant) -> Json:
    return {
        "id": grant.id,
        "person": grant.person_id,
        "scope": grant.scope,
        "tool": grant.tool,
        "arguments": grant.arguments,
        "agentId": grant.agent_id,
        "sessionId": grant.session_id,
        "scheduleId": grant.schedule_id,
        "runId": grant.run_id,
        "workspace": grant.workspace,
        "givenBy": grant.given_by,
        "createdAt": iso_time(grant.created_at),
    }


def token(token: Token) -> Json:
    return {
        "id": token.id,
        "user": token.person.user,
        "tenant": token.tenant,
        "role": token.person.role,
        "agents": token.person.agents,
        "createdAt": iso_time(token.created_at),
        "expiresAt": iso_time(token.expires_at) if 0 < token.expires_at < math.inf else None,
        "revoked": token.expires_at == 0,
    }


def pairing(pairing: Pairing) -> Json:
    return {
        "code": pairing.code,
        "person": pairing.person_id,
        "name": pairing.person.name,
        "expiresAt": iso_time(pairing.expires_at),
    }


def event(event: Event) -> Json:
    view = {"runId": event.run_id, "sessionId": event.session_id} | event.data
    view.pop(PRIVATE, None)
    return view


def session(session: Session) -> Json:
    start, name = f"{session.owner}/{session.agent_id}/", session.conversation or ""
    return {
        "sessionId": session.id,
        "agentId": session.agent_id,
        "conversationId": name.removeprefix(start) if name.startswith(start) else None,
        "owner": session.owner,
        "title": session.title,
        "archived": session.archived,
        "open": session.open,
        "turns": session.turns,
        "workspace": session.workspace,
        "lastEventId": session.last_event,
        "createdAt": iso_time(session.created_at),
        "activeAt": iso_time(session.active_at),
        "cursor": session_cursor(session),
    }


def session_cursor(session: Session) -> str:
    """Return a session's place in a list. It stays valid if the session moves or is deleted."""
    return f"{session.active_at!r}_{session.id}"


def agent(agent: Agent) -> Json:
    return {
        "id": agent.id,
        "tenant": agent.tenant,
        "name": agent.name,
        "description": agent.description,
        "agentType": agent.agent_type,
        "systemPrompt": agent.system_prompt,
        "maxIterations": agent.max_iterations,
        "enabled": agent.enabled,
        "icon": agent.icon,
        "tags": agent.tags,
        "model": agent.model,
        "tools": agent.tools,
        "workspace": agent.workspace,
        "workspaces": agent.workspaces,
        "approvePlan": agent.approve_plan,
        "outputSchema": agent.output_schema,
    }
