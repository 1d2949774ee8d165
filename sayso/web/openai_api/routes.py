"""The routes of the OpenAI-compatible API: `/v1/models` and `/v1/chat/completions`."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Annotated

import orjson
from pydantic import Field
from quart import Response, request

from sayso.runtime.core import clock, views
from sayso.runtime.core.errors import Invalid, StoreUnavailable
from sayso.runtime.core.records import Agent, Run
from sayso.runtime.core.values import Json, Usage, new_id
from sayso.runtime.people import access
from sayso.runtime.runs import transcripts
from sayso.runtime.runs.submissions import Submission
from sayso.web import http, uploads
from sayso.web.auth import Downstream, caller, downstream_token, read_as_caller
from sayso.web.http import Bare, bare, engine
from sayso.web.openai_api import commands, protocol, request_parser
from sayso.web.openai_api.protocol import Chunks, Completion, CompletionRequest, Model, ModelList
from sayso.web.openai_api.reply import CompletionFailed, Reply
from sayso.web.router import Header, Routes

routes = Routes("openai", "/v1", error=protocol.CompletionError, strict=False)

Key = Annotated[
    str | None,
    Header("Idempotency-Key"),
    Field(max_length=255, description="The same request with the same key gets the same run."),
]
Retries = Annotated[
    int, Header("X-Stainless-Retry-Count"), Field(description="OpenAI's SDKs send it.")
]


@routes.errorhandler(CompletionFailed)
async def handle_failure(error: CompletionFailed) -> Response:
    return protocol.failure(error.status, str(error), error.code)


@routes.get("/models")
async def list_models() -> Bare[ModelList]:
    """List the enabled agents that the caller may use."""
    found = await read_as_caller(access.usable_agents, enabled=True)
    return bare({"object": "list", "data": [_model(agent) for agent in found]})


@routes.get("/models/<path:name>")
async def get_model(name: str) -> Bare[Model]:
    """Read the agent of this name."""
    return bare(_model(await _agent(name)))


@routes.post("/chat/completions")
async def create_completion(
    body: CompletionRequest, key: Key = None, retries: Retries = 0, downstream: Downstream = None
) -> Bare[Completion] | Chunks:
    """Send a conversation to an agent.

    If a call needs approval, the reply is a message that explains how to continue. For programs,
    the `sayso` field has the run, with its `status` and `approvalId`.
    """
    by, agent, token = caller(), await _agent(body.model), await downstream_token(downstream)
    # A large request, or one of unknown length, is parsed off the event loop.
    if (request.content_length or http.MAX_BODY_BYTES) < 2**18:
        parsed = request_parser.parse(body, by, key, retry=retries > 0)
    else:
        parsed = await asyncio.to_thread(request_parser.parse, body, by, key, retry=retries > 0)
    if command := commands.parse(parsed.content):
        outcome = await commands.execute(engine(), by, parsed.transcript, *command, token)
        opening, run = outcome or (commands.NOTHING, None)
    else:
        opening, run = "", await _submit(parsed, agent, token)
    # Drop the encoded files, which would otherwise stay in memory until the answer is complete.
    parsed = replace(parsed, files=(), earlier_files=())
    body.messages.clear()
    origin = request.host_url.rstrip("/")
    reply = Reply(engine(), parsed.transcript, run, origin, opening, live=bool(body.stream))
    common_fields = {"id": f"chatcmpl-{new_id()}", "created": int(clock.now()), "model": agent.name}
    response: Bare[Completion] | Chunks
    if body.stream:
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        response = http.stream(
            _chunks(reply, common_fields, include_usage=include_usage), at_once=True
        )
    else:
        response = bare(await _completion(reply, common_fields))
    ignored = [name for name in body.model_extra or () if re.fullmatch(r"\w{1,40}", name, re.A)]
    if ignored:
        response.headers["X-Sayso-Ignored"] = ", ".join(ignored[:40])
    return response


async def _agent(name: str) -> Agent:
    if not (found := await read_as_caller(access.usable_agents, name=name)):
        raise CompletionFailed(
            404, f"There is no agent {name!r}. See /v1/models.", "model_not_found"
        )
    return found[0]


def _model(agent: Agent) -> Json:
    return {"id": agent.name, "object": "model", "created": 0, "owned_by": agent.tenant}


async def _submit(parsed: request_parser.ParsedRequest, agent: Agent, token: str | None) -> Run:
    by, transcript = caller(), parsed.transcript
    limit = engine().config.limits.max_message_characters
    if len(transcript.instructions) > limit:
        raise Invalid(f"The system messages are over the limit of {limit:,} characters.")
    if not (parsed.content.strip() or parsed.files):
        raise Invalid("The message is empty.")
    attachments = []
    if parsed.files or parsed.earlier_files:  # An existing session already has the earlier files.
        known = await engine().write(lambda work: transcripts.history(work, transcript))
        attachments = await asyncio.to_thread(parsed.attachments, with_earlier=not known)
    submission = Submission(
        sender=by,
        agent=agent.id,
        content=parsed.content,
        attachments=await uploads.store(attachments, by),
        downstream_token=token,
    )
    return await engine().write(
        lambda work: transcripts.submit_transcript(work, transcript, submission)
    )


async def _completion(reply: Reply, common_fields: Json) -> Json:
    message = {
        "role": "assistant",
        "content": "".join([d["content"] async for d in reply.deltas()]),
    }
    if reply.run and reply.run.thinking:
        message["reasoning_content"] = reply.run.thinking
    return common_fields | {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": _usage(reply.run),
        "sayso": reply.run and views.run(reply.run),
    }


async def _chunks(
    reply: Reply, common_fields: Json, *, include_usage: bool
) -> AsyncGenerator[bytes, None]:
    common_fields = common_fields | {"object": "chat.completion.chunk"}

    def chunk(delta: Json, finish: str | None = None, **more: object) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return _data(common_fields | {"choices": [choice]} | more)

    first: Json = {"role": "assistant"}
    try:
        async with contextlib.aclosing(reply.deltas()) as deltas:
            async for delta in deltas:
                yield chunk(first | delta)
                first = {}
    except CompletionFailed as error:
        yield _data(protocol.fault(error.status, str(error), error.code))
    except StoreUnavailable as error:
        yield _data(protocol.fault(503, reply.engine.config.secrets.mask(str(error))))
    else:
        yield chunk(first, "stop", sayso=reply.run and views.run(reply.run))
        if include_usage:
            yield _data(common_fields | {"choices": [], "usage": _usage(reply.run)})
    yield b"data: [DONE]\n\n"


def _data(payload: Json) -> bytes:
    return b"data: %s\n\n" % orjson.dumps(payload)


def _usage(run: Run | None) -> Json:
    usage = run.usage if run else Usage()
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
