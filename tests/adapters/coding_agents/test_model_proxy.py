"""The model's key works for inference only, and every request is metered."""

import asyncio
import json
import socket
import struct

import aiohttp
import pytest
from yarl import URL

from sayso.adapters.coding_agents.inference import ModelRoute
from sayso.adapters.coding_agents.metering import Meter
from sayso.adapters.coding_agents.model_proxy import ModelProxy
from sayso.adapters.tools.network.credentials import Credential
from sayso.runtime.core.tasks import cancel_and_wait
from sayso.runtime.core.values import Usage
from tests.fakes.inference import INPUT_TOKENS, KEY, OUTPUT_TOKENS
from tests.support.api import eventually


@pytest.fixture
async def send(inference):
    async def may_send():
        return send.is_allowed

    async def send(body, path="/v1/responses", method="POST"):
        async with aiohttp.request(method, f"{origin}{path}", json=body) as answer:
            return answer.status, await answer.text()

    key = {"header": "authorization", "value": f"Bearer {KEY}", "secrets": [KEY]}
    credential = Credential(name="model", url=URL(inference.url), tenants=(), **key)
    route = ModelRoute(
        api="openai", model="ours", credential=credential, headers={}, query={}, timeout=30
    )
    send.uses, send.is_allowed = [], True
    with socket.create_server(("127.0.0.1", 0)) as listener:
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        send.address = listener.getsockname()
        proxy = ModelProxy(route, URL(origin), may_send, send.uses, str)
        task = asyncio.create_task(proxy.serve(listener))
        yield send
        await cancel_and_wait([task])


async def test_a_request_gets_the_key_and_the_settings_model(send, inference):
    tool = {"type": "function", "parameters": {"properties": {"file_id": {"type": "url"}}}}
    picture = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    body = {"tools": [tool], "input": [{"content": [picture]}]}
    assert (await send(body | {"model": "dear", "service_tier": "priority"}))[0] == 200
    assert inference.requests == [body | {"model": "ours", "store": False}]
    assert [use.usage for use in send.uses] == [Usage(INPUT_TOKENS, OUTPUT_TOKENS)]

    inference.script(400)
    status, text = await send(body)
    assert status == 400 and KEY not in text + send.uses[1].error and not send.uses[1].usage.total
    send.is_allowed = False
    assert (await send(body))[0] == 403 and len(inference.requests) == 2


async def test_nothing_but_inference_reaches_the_provider(send, inference):
    search = {"type": "web_search"}
    parts = (
        {"type": "additional_tools", "tools": [{"type": "namespace", "tools": [search]}]},
        {"type": "input_image", "image_url": "https://pictures.example/a.png"},
        {"type": "image_url", "image_url": {"url": "https://pictures.example/a.png"}},
        {"type": "document", "source": {"type": "url", "url": "https://files.example/a"}},
        {"type": "input_file", "file_url": "https://files.example/a"},
        {"type": "video_url", "video_url": {"url": "https://files.example/a"}},
        {"type": "file", "file": {"file_data": "https://files.example/a"}},
        {"type": "input_file", "file_id": "file-1"},
        {"type": "item_reference", "id": "msg_1"},
    )
    bodies = [{"input": [{"content": [part]}]} for part in parts]
    bodies += [{"tools": [search]}, {"previous_response_id": "r"}, {"background": True}]
    for body in bodies:
        assert (await send(body))[0] == 403, body
    assert (await send([]))[0] == 400
    for request in ("GET /v1/responses", "POST /v1/files", "DELETE /v1/responses/r"):
        method, path = request.split()
        status, text = await send({}, path, method)
        assert status == 403 and "only for inference" in text
    assert inference.requests == send.uses == []


async def test_an_agent_that_hangs_up_pays_for_the_whole_answer(send, inference):
    inference.script(answer := asyncio.Event(), "word " * 200_000)
    body = b'{"tools": [{"type": "function"}]}'
    head = b"POST /v1/responses HTTP/1.1\r\nHost: %b:%d\r\nContent-Length: %d\r\n\r\n"
    host, port = send.address
    with socket.create_connection(send.address) as agent:
        agent.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        agent.sendall(head % (host.encode(), port, len(body)) + body)
        await eventually(lambda: inference.requests)
    answer.set()
    [use] = await eventually(lambda: send.uses)
    assert use.usage == Usage(INPUT_TOKENS, OUTPUT_TOKENS)


def stream(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


CACHED = {"input_tokens": 10, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 10}
START = {"type": "message_start", "message": {"usage": CACHED | {"output_tokens": 1}}}
CHAT = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}

REPLY = {"input_tokens": 20, "output_tokens": 7}
COMPACTION = {"type": "compaction", "input_tokens": 900, "output_tokens": 30}
COMPACTED = REPLY | {"iterations": [COMPACTION, REPLY | {"type": "message"}]}


@pytest.mark.parametrize(
    ("answer", "usage"),
    [
        (stream(START, {"usage": {"output_tokens": 7}}), Usage(100, 7, 80, cache_write_tokens=10)),
        (stream(START, *[{"delta": "word"}] * 19), Usage(100, 20, 80, cache_write_tokens=10)),
        (stream({"usage": None}, {"usage": CHAT}) + b"data: [DONE]\n\n", Usage(9, 2, 4)),
        (json.dumps({"usage": CHAT}).encode(), Usage(9, 2, 4)),
        (stream({"delta": "word"}), Usage(1000, 1)),
        (stream({"usage": COMPACTED}), Usage(920, 37)),
    ],
    ids=["Anthropic", "hung up", "chat completions", "not streamed", "no usage", "compacted"],
)
def test_usage_is_read_however_the_answer_is_cut(answer, usage):
    meter = Meter(request_bytes=4000)
    meter.begin(200, is_stream=answer.startswith(b"data:"))
    for start in range(0, len(answer), 7):
        meter.feed(answer[start : start + 7])
    assert meter.usage() == usage
