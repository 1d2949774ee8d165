"""Records as clients see them, in events and over HTTP. These shapes are public."""

from datetime import UTC, datetime

from sayso.runtime.records import Agent, Decision, Event, Fact, Plan, Run, Session
from sayso.runtime.values import Json, Usage


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def usage(counts: Usage) -> Json:
    return {
        "promptTokens": counts.prompt_tokens,
        "completionTokens": counts.completion_tokens,
        "cachedTokens": counts.cached_tokens,
    }


def plan(plan: Plan) -> Json:
    steps = [
        {"index": n, "description": s.description, "status": s.status, "result": s.result}
        for n, s in enumerate(plan.steps)
    ]
    return {"planId": plan.id, "steps": steps}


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
        "plan": plan(run.plan) if run.plan else None,
        "thinking": run.thinking,
        "files": files(run),
        "scheduleId": run.schedule_id,
    }


def files(run: Run) -> list[Json]:
    return [
        {"name": file.name, "mediaType": file.media_type, "size": file.size}
        | {"url": f"/api/v1/runs/{run.id}/files/{number}"}
        for number, file in enumerate(run.files)
    ]


def fact(fact: Fact) -> Json:
    return {
        "id": fact.id,
        "fact": fact.text,
        "group": fact.room,
        "createdAt": moment(fact.created_at),
    }


def decision(decision: Decision) -> Json:
    call = decision.call
    return {
        "approvalId": decision.id,
        "runId": decision.run_id,
        "sessionId": decision.session_id,
        "kind": decision.kind,
        "callId": call and call.id,
        "tool": call and call.tool,
        "arguments": call and call.arguments,
        "diff": decision.diff,
        "reason": decision.reason,
        "askedBy": decision.asker.id,
        "status": decision.status,
        "votes": [
            {"by": vote.person_id, "choice": vote.choice, "reason": vote.reason}
            for vote in decision.votes
        ],
        "expiresAt": moment(decision.expires_at),
    }


def event(event: Event) -> Json:
    return {"runId": event.run_id, "sessionId": event.session_id} | event.data


def session(session: Session) -> Json:
    return {
        "sessionId": session.id,
        "agentId": session.agent_id,
        "title": session.title,
        "open": session.open,
        "turns": session.turns,
        "workspace": session.workspace,
        "activeAt": moment(session.active_at),
    }


def agent(agent: Agent) -> Json:
    return {
        "id": agent.id,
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
        "approvePlan": agent.approve_plan,
        "outputSchema": agent.output_schema,
    }
