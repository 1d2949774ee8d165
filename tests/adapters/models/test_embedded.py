"""The embedded model, for real: a tiny random checkpoint, from a fake hub, through llama.cpp."""

import asyncio
import hashlib
import json
import os
import signal
import socket
import string
import subprocess
import sys
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from aiohttp import web

from sayso.adapters.child_process import HUB_SETTINGS
from sayso.adapters.models import embedded
from sayso.adapters.models.embedded import demo, examples, weights
from sayso.adapters.models.embedded.convert import convert
from sayso.adapters.models.embedded.download import DEMO_REVISION, choose
from sayso.adapters.models.embedded.server import LocalModel
from sayso.config.models import ModelSettings
from sayso.runtime.core.values import Message, ToolCall, Usage
from sayso.runtime.models.adaptations import Adaptations
from sayso.runtime.ports.model import Completion, ContextOverflow, ModelError, Request
from sayso.runtime.ports.tool import ToolSpec
from sayso.wiring.models import FactFinder
from tests.support.asking import FOREIGN, answered, askers

SYSTEM = Message("system", "Be brief.")
HI = Request([SYSTEM, Message("user", "hi")])
WIDTH, WINDOW = 64, 4096


@dataclass
class Heard:
    text: str = ""

    def write(self, delta):
        self.text += delta

    think = write


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """One layer of random weights, with a token for each byte. It babbles letters without end."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = [*special, *gguf.vocab.bytes_to_unicode().values(), "ab", "<tool_call>Ċ"]
    layer = "model.layers.0"
    shapes = {
        "model.embed_tokens": (len(tokens), WIDTH),
        "model.norm": (WIDTH,),
        f"{layer}.input_layernorm": (WIDTH,),
        f"{layer}.post_attention_layernorm": (WIDTH,),
        **{f"{layer}.self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qo"},
        **{f"{layer}.self_attn.{part}_proj": (WIDTH // 2, WIDTH) for part in "kv"},
        **{f"{layer}.mlp.{part}_proj": (WIDTH, WIDTH) for part in ("gate", "up", "down")},
    }
    random = np.random.default_rng(0)
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, shape in shapes.items():
        values = random.normal(size=shape).astype(np.float32)
        if name == "model.embed_tokens":
            values[[token not in string.ascii_letters for token in tokens]] *= 0.001
        raw = (values.view(np.uint32) >> 16).astype("<u2").tobytes()
        offsets = [len(data), len(data) + len(raw)]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        data += raw
    config = {
        "vocab_size": len(tokens),
        "max_position_embeddings": WINDOW,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    tokenizer = {
        "added_tokens": [{"id": id_, "content": token} for id_, token in enumerate(special)],
        "model": {"vocab": {token: id_ for id_, token in enumerate(tokens)}, "merges": ["a b"]},
    }
    folder = tmp_path_factory.mktemp("checkpoint")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    index = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(index).to_bytes(8, "little") + index + data)
    return folder


@pytest.fixture(scope="module")
def tiny(checkpoint, tmp_path_factory):
    target = tmp_path_factory.mktemp("converted") / "tiny.gguf"
    convert(checkpoint, target)
    return target


@dataclass
class Hub:
    repos: dict[str, dict[str, bytes]] = field(default_factory=dict)
    asked: list[str] = field(default_factory=list)
    stalls: bool = False
    stalled: asyncio.Event = field(default_factory=asyncio.Event)

    def files(self, request):
        self.asked.append(repo := f"{request.match_info['owner']}/{request.match_info['repo']}")
        if repo not in self.repos:
            raise web.HTTPForbidden
        return self.repos[repo]

    async def info(self, request):
        siblings = [{"rfilename": name} for name in self.files(request)]
        return web.json_response({"id": self.asked[-1], "siblings": siblings})

    async def file(self, request):
        body = self.files(request)[request.match_info["file"]]
        headers = {"X-Repo-Commit": DEMO_REVISION, "ETag": hashlib.sha256(body).hexdigest()}
        if self.stalls and request.method == "GET":
            response = web.StreamResponse(headers=headers | {"Content-Length": str(len(body))})
            await response.prepare(request)
            self.stalled.set()
            await asyncio.Event().wait()
        return web.Response(body=body, headers=headers)


@pytest.fixture
async def hub(tmp_path, monkeypatch):
    hub, app = Hub(), web.Application()
    app.router.add_get("/api/models/{owner}/{repo}", hub.info)
    app.router.add_get("/{owner}/{repo}/resolve/{revision}/{file:.+}", hub.file)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    for name in list(os.environ):
        if name.upper().startswith(HUB_SETTINGS):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{runner.addresses[0][1]}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    yield hub
    await runner.cleanup()


@pytest.fixture
def go_offline(hub, monkeypatch):
    with socket.socket() as unheard:  # Bound, so nobody else has the port, but not listening.
        unheard.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        yield lambda: monkeypatch.setenv("HF_ENDPOINT", address)


@pytest.fixture
def said():
    return []


@pytest.fixture
async def start(hub, tmp_path, said):
    models = []

    async def start(name=None, context_tokens=None):
        model = await embedded.start(
            name, folder=tmp_path / "models", context_tokens=context_tokens, say=said.append
        )
        models.append(model)
        return model

    yield start
    for model in models:
        await model.close()


@pytest.fixture
def children(monkeypatch):
    """The processes that were started, each with its arguments and its environment."""
    started, real = [], asyncio.create_subprocess_exec

    async def recording(*arguments, **options):
        process = await real(*arguments, **options)
        started.append((process, arguments, options["env"]))
        return process

    monkeypatch.setattr(asyncio, "create_subprocess_exec", recording)
    return started


async def failure(starting):
    with pytest.raises(ModelError) as caught:
        await starting
    assert "\n" not in str(caught.value)
    return str(caught.value)


# Getting the weights


async def test_the_default_is_downloaded_once(hub, start, said, tiny):
    hub.repos[weights.DEFAULT] = {"Qwen3-1.7B-Q8_0.gguf": tiny.read_bytes(), "README.md": b"."}
    assert (await start()).name == "Qwen3-1.7B-Q8_0"
    assert said == [f"Downloading Qwen3-1.7B-Q8_0.gguf from {weights.DEFAULT}. This happens once."]
    hub.asked.clear()
    assert (await start()).name == "Qwen3-1.7B-Q8_0"
    assert hub.asked == []


async def test_the_demo_stands_in_for_the_default_and_then_starts_offline(
    hub, start, said, checkpoint, go_offline
):
    hub.repos[weights.DEMO] = {file.name: file.read_bytes() for file in checkpoint.iterdir()}
    assert (await start()).name == "SmolLM2-360M-Instruct (demo model)"
    assert said[0].startswith(f"Could not download {weights.DEFAULT}: the hub refused (HTTP 403).")
    assert [line.split()[0] for line in said[1:]] == ["Downloading", "Converting"]

    go_offline()
    said.clear()
    model = await start()
    [line] = said
    assert "cannot be reached" in line
    assert "demo model" in line
    heard = Heard()
    reply = await model.complete(HI, heard)
    assert reply.message.content == heard.text != ""
    assert reply.usage.completion_tokens == demo.PARAMETERS["max_tokens"]


async def test_a_named_model_never_falls_back(hub, start):
    assert await failure(start("ann/private:Q4_0")) == (
        "Could not download ann/private:Q4_0: the hub refused (HTTP 403)."
    )
    assert hub.asked == ["ann/private"]


async def test_offline_with_nothing_cached(start, go_offline):
    go_offline()
    assert "No model is on this machine" in await failure(start())


@pytest.mark.parametrize("name", ["ann/m:q8_0", "ann/m/m-Q8_0.gguf"])
async def test_a_file_is_picked_from_a_repository(hub, tmp_path, name):
    hub.repos["ann/m"] = {"m-Q4_K_M.gguf": b"GGUF four", "m-Q8_0.gguf": b"GGUF eight"}
    found = await weights.find(name, tmp_path, print)
    assert (found.label, found.path.read_bytes()) == ("m-Q8_0", b"GGUF eight")


SHARDS = ["F16/m-F16-00001-of-00002.gguf", "F16/m-F16-00002-of-00002.gguf"]
FILES = [*SHARDS, "README.md", "m-BF16.gguf", "m-Q8_0.gguf", "m.Q4_K_M.gguf", "mmproj-Q5_0.gguf"]


@pytest.mark.parametrize(
    ("files", "quant", "file", "chosen"),
    [
        (FILES, None, None, ["m.Q4_K_M.gguf"]),
        (FILES, "f16", None, SHARDS),
        (FILES, None, SHARDS[1], SHARDS),
        (["only.gguf", "mmproj.gguf"], None, None, ["only.gguf"]),
    ],
)
def test_choosing_among_files(files, quant, file, chosen):
    assert choose(files, quant=quant, file=file) == chosen


@pytest.mark.parametrize(
    ("files", "quant", "complaint"),
    [
        (["model.safetensors"], None, "no GGUF file"),
        (["a.gguf", "b.gguf"], None, "a.gguf, b.gguf"),
        (FILES, "Q4_K", "m.Q4_K_M.gguf"),
        (FILES, "Q5_0", "name one of its files"),
    ],
)
def test_no_guessing_among_files(files, quant, complaint):
    with pytest.raises(LookupError, match=complaint):
        choose(files, quant=quant, file=None)


@pytest.mark.parametrize("how", ["cancelled", "ctrl-c"])
async def test_an_interrupted_download_ends_and_leaves_nothing(hub, start, children, tmp_path, how):
    hub.repos[weights.DEFAULT] = {"model.gguf": b"GGUF"}
    hub.stalls = True
    starting = asyncio.create_task(start())
    await hub.stalled.wait()
    [(process, _, _)] = children
    if how == "cancelled":
        starting.cancel()
        await asyncio.wait([starting])
    else:
        process.send_signal(signal.SIGINT)
        assert "interrupted" in await failure(starting)
    assert process.returncode == 130
    assert weights.DEMO not in hub.asked
    assert not list(tmp_path.rglob("*.incomplete"))


def test_a_failed_conversion_leaves_no_file(checkpoint, tmp_path, monkeypatch):
    def full_disk(self):
        raise OSError("No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensors_to_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        convert(checkpoint, tmp_path / "model.gguf")
    assert list(tmp_path.iterdir()) == []


async def test_without_the_extra(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    assert "'sayso[embedded]'" in await failure(start())


@pytest.mark.parametrize("name", ["/nowhere/m.gguf", "models/m.gguf", "qwen", "~nobody-at-all/m"])
async def test_a_missing_file_is_not_looked_for_on_the_hub(hub, start, name):
    assert "There is no model file at" in await failure(start(name))
    assert hub.asked == []


async def test_a_file_that_is_not_gguf(start, checkpoint):
    assert "is not a GGUF file" in await failure(start(str(checkpoint / "config.json")))


async def test_a_file_that_the_server_cannot_load(start, tiny, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(tiny.read_bytes()[:-5000])
    text = await failure(start(str(cut)))
    assert "cut did not start" in text
    assert "corrupted or incomplete" in text


# The server


async def test_requests_at_once_are_all_answered_and_bounded(start, tiny, monkeypatch):
    monkeypatch.setitem(embedded.PARAMETERS, "max_tokens", 20)
    model = await start(str(tiny))
    replies = await asyncio.gather(*(model.complete(HI, Heard()) for _ in range(5)))
    assert [reply.usage.completion_tokens for reply in replies] == [20] * 5


async def test_the_window_is_the_one_that_the_model_has(start, tiny):
    model = await start(str(tiny), context_tokens=2 * WINDOW)
    assert model.context_tokens == WINDOW
    with pytest.raises(ContextOverflow):
        await model.complete(Request([SYSTEM, Message("user", "x" * WINDOW)]), Heard())


async def test_the_server_has_a_key_and_none_of_our_secrets(start, tiny, children, monkeypatch):
    monkeypatch.setenv("SLACK_BOT_TOKEN", "secret")
    monkeypatch.setenv("HF_TOKEN", "secret")
    model = await start(str(tiny))
    [(_, arguments, environment)] = children
    assert "secret" not in environment.values()
    assert model._key not in str((arguments, environment))
    assert model._address.startswith("http://127.0.0.1:")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="401"):
        direct.open(f"{model._address}/v1/chat/completions", b"{}")


async def test_a_server_that_dies_is_started_again_until_closed(start, tiny, children, monkeypatch):
    model = await start(str(tiny))

    class Killer(Heard):
        def write(self, delta):
            if not self.text:
                children[0][0].kill()
            super().write(delta)

    with pytest.raises(ModelError, match="starts again") as caught:
        await model.complete(HI, Killer())
    assert caught.value.transient
    monkeypatch.setitem(embedded.PARAMETERS, "max_tokens", 20)
    assert (await model.complete(HI, Heard())).message.content

    await model.close()
    assert "shut down" in await failure(model.complete(HI, Heard()))
    assert [process.returncode for process, _, _ in children] == [-signal.SIGKILL, 0]


GATEWAY = """
import asyncio, pathlib, sys
from sayso.adapters.models import embedded

async def main(path):
    model = await embedded.start(path, folder=pathlib.Path(), context_tokens=None, say=print)
    heavy = [package for package in embedded.PACKAGES if package in sys.modules]
    print(model._address.rpartition(":")[2], *heavy, flush=True)
    await asyncio.Event().wait()

asyncio.run(main(sys.argv[1]))
"""


async def test_the_gateway_stays_light_and_its_server_ends_when_it_is_killed(tiny):
    with subprocess.Popen([sys.executable, "-c", GATEWAY, tiny], stdout=subprocess.PIPE) as gateway:
        try:
            port, *heavy = gateway.stdout.readline().split()
            socket.create_connection(("127.0.0.1", int(port))).close()
        finally:
            gateway.kill()
    assert heavy == []
    with pytest.raises(ConnectionError):
        while True:
            socket.create_connection(("127.0.0.1", int(port))).close()
            await asyncio.sleep(0.02)


async def test_llama_cpp_reads_calls_through_the_demo_template(tiny):
    """The grammar that llama.cpp derives from the template makes even noise into a call."""
    opening_tag = 3 + 256 + 1  # The checkpoint's last token.
    parameters = demo.PARAMETERS | {"logit_bias": [[opening_tag, 1000]]}
    model = LocalModel(
        "tiny", tiny, context_tokens=WINDOW, template=demo.TEMPLATE, parameters=parameters
    )
    try:
        reply = await model.complete(Request(HI.messages, [examples.CHAT]), Heard())
    finally:
        await model.close()
    call = reply.message.calls[0]
    assert (call.tool, call.arguments, call.defect) == ("chat", {}, None)


async def test_a_real_llama_cpp_states_its_window_and_takes_both_apis_at_a_bare_address(tiny):
    local = LocalModel("tiny", tiny, context_tokens=2048, template=demo.TEMPLATE, parameters={})
    try:
        await local.start()
        server = SimpleNamespace(settings={"base_url": local._address, "api_key": local._key})
        entry = ModelSettings.model_validate(server.settings | {"name": "tiny"})
        assert (await FactFinder(entry, Adaptations())(True)).context_tokens == 2048
        async with askers(server) as make:
            for api in ("chat", "responses"):
                ask = await make(name="tiny", api=api, max_tokens=8)
                assert (await ask(HI.messages[1], *answered(FOREIGN), may_call=False)).content
                assert ask.usage.completion_tokens == 8
    finally:
        await local.close()


# The demo model's prompts

WRITE = ToolSpec("write_file", "A long description.", {"type": "object"})
WEATHER = ToolSpec("weather", "The forecast.", {"type": "object"})
CALL = ToolCall("1", "write_file", {"path": "a.txt", "content": "A"})
EARLIER = [
    Message("user", "Write a.txt"),
    Message("assistant", calls=(CALL,)),
    Message("tool", "Wrote 1 bytes to a.txt.", call_id="1"),
    Message("assistant", "Done."),
]


class Scripted:
    name, context_tokens = "scripted", 8192

    def __init__(self):
        self.requests, self.replies = [], []
        self.asked = asyncio.Event()

    async def complete(self, request, listener):
        self.requests.append(request)
        self.asked.set()
        if not self.replies:
            await asyncio.Event().wait()
        reply = self.replies.pop(0)
        if reply.content:
            listener.write(reply.content)
        return Completion(reply, Usage(10, 1))

    async def close(self):
        self.replies.clear()


@pytest.fixture
async def ask():
    """Put one request through the wrapper, whose warm-up never ends."""
    inner = Scripted()
    model = demo.DemoModel(inner)
    await inner.asked.wait()

    async def ask(messages, tools, *replies):
        inner.replies += replies
        heard = Heard()
        completion = await model.complete(Request([SYSTEM, *messages], tools), heard)
        assert heard.text == completion.message.content
        return completion, inner.requests

    yield ask
    await model.close()


async def test_a_tool_is_chosen_from_examples_of_the_offered_tools_alone(ask):
    question = Message("user", "Write b.txt")
    chosen = Message("assistant", calls=(CALL, CALL))
    reply, [_, sent] = await ask([*EARLIER, question], [WEATHER, WRITE], chosen)
    assert reply.message == Message("assistant", calls=(CALL,))
    assert [tool.name for tool in sent.tools] == ["chat", "write_file", "weather"]
    assert {call.tool for m in sent.messages for call in m.calls} == {"chat", "write_file"}
    assert sent.messages[-1] == question
    assert EARLIER[0] not in sent.messages


async def test_the_warm_up_reads_the_prefix_of_later_requests(ask):
    tools = [ToolSpec(name, "Other words.", {}) for name in sorted(examples.BRIEF_SPECS)]
    _, [warm_up, sent] = await ask(EARLIER[:1], tools, EARLIER[1])
    assert (warm_up.tools, warm_up.messages[:-1]) == (sent.tools, sent.messages[:-1])


async def test_choosing_no_tool_leads_to_a_reply_from_the_conversation(ask):
    no_tool = Message("assistant", calls=(ToolCall("2", "chat", {}),))
    thanks, welcome = Message("user", "Thanks"), Message("assistant", "You are welcome.")
    reply, [*_, sent] = await ask([*EARLIER, thanks], [WRITE], no_tool, welcome)
    assert reply == Completion(welcome, Usage(20, 2))
    assert sent == Request([SYSTEM, *examples.SMALL_TALK, EARLIER[0], EARLIER[3], thanks])


async def test_talking_instead_of_choosing_counts_as_no_tool(ask):
    rambling, welcome = Message("assistant", "P.S.", (CALL,)), Message("assistant", "Welcome.")
    reply, _ = await ask([Message("user", "Thanks")], [WRITE], rambling, welcome)
    assert reply.message == welcome


async def test_a_request_without_tools_gets_the_results_and_no_examples(ask):
    summarise = Message("user", "Summarise.")
    _, [_, sent] = await ask([*EARLIER, summarise], [], Message("assistant", "A file."))
    result = Message("user", "Tool result: Wrote 1 bytes to a.txt.")
    assert sent == Request([SYSTEM, EARLIER[0], result, EARLIER[3], summarise])


@pytest.mark.parametrize(("ok", "opening"), [(True, "I wrote"), (False, "I could not")])
async def test_a_result_is_reported_after_examples_with_the_same_outcome(ask, ok, opening):
    result = Message("tool", "The outcome.", call_id="1", ok=ok)
    _, [_, sent] = await ask([*EARLIER[:2], result], [WRITE], Message("assistant", "So."))
    [example] = [message for message in sent.messages if message.role == "assistant"]
    assert example.content.startswith(opening)
    assert sent.messages[-1] == Message("user", "Write a.txt\nTool result: The outcome.")
    assert not sent.tools


async def test_a_late_result_is_not_taken_for_the_answer_to_a_later_message(ask):
    meanwhile = [Message("user", "hi"), Message("assistant", "Hello.")]
    messages = [EARLIER[0], *meanwhile, *EARLIER[1:3]]
    _, [_, sent] = await ask(messages, [WRITE], Message("assistant", "So."))
    assert sent.messages[-1].content.startswith("Please write file a.txt\n")
