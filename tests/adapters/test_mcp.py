"""MCP servers, through a running gateway."""

import asyncio
import base64
import contextlib
import io
import json
import re
import socket
import sys
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from PIL import Image

from sayso import config
from sayso.adapters.mcp import server as supervisor
from sayso.adapters.mcp import stdio
from sayso.cli import mcp_servers
from sayso.cli.data import with_stored_entries
from sayso.runtime.tools import toolbox
from tests.fakes import mcp as fake
from tests.fakes.mcp import tool
from tests.fakes.mcp_http import FakeMcp
from tests.fakes.model import API_KEY, Reply, call, pictures, texts
from tests.support.api import at, eventually
from tests.support.world import allow

DESK = {"command": sys.executable, "args": ["-IS", fake.__file__]}
ALL = [allow("*")]


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_BACKOFF", 0.02)
    monkeypatch.setattr(supervisor, "MAX_BACKOFF", 0.3)
    monkeypatch.setattr(supervisor, "CHECK_GAP", 0.01)


@pytest.fixture
async def remote():
    async with FakeMcp() as remote:
        yield remote


async def use(world, name, /, headers=None, **arguments):
    """What the model is told when it makes this call."""
    said = f"job {len(world.model.requests)}"
    world.model.on(said, call(name, **arguments), "done")
    run = await world.api.data("POST", at("new", "chat"), {"content": said}, headers=headers)
    assert run["status"] == "COMPLETED", run
    return texts(world.model.requests[-1], "tool")[-1]


async def problems(world):
    listed = await world.api.data("GET", "/api/v1/tools")
    return {part["name"]: part["problem"] for part in listed["parts"]}


async def troubled(world, name, words):
    async def shown():
        return words in ((await problems(world))[name] or "")

    await eventually(shown)


def offered(request):
    return {t["function"]["name"]: t["function"] for t in request["tools"]}


def calls(world):
    return (world.folder / "calls").read_text().split()


def alive(pid):
    try:
        return " Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


async def test_a_started_server_is_guarded_told_who_calls_and_ended_with_its_children(
    world, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    own = DESK | {"env": {"DESK_TOKEN": "the-desks-own", "PORT": 80}, "trust_hints": True}
    servers = {"desk": own, "plain": DESK | {"tools": ["pe*"]}, "theirs": DESK | {"tenants": ["b"]}}
    api = await world.start(mcp=servers, guard=[allow("desk__spawn")])
    world.model.on("go", call("desk__say", text="héllo"), "done")
    world.model.on("look", call("plain__peek"), "done")
    run = await api.chat("go")
    assert run["status"] == (await api.chat("look"))["status"] == "PAUSED"
    assert not (world.folder / "calls").exists()
    await api.decide(run)
    await api.reaches(run, "COMPLETED")
    request = world.model.requests[-1]
    assert texts(request, "tool") == ["héllo"] and calls(world) == ["say"]
    assert [n for n in offered(request) if re.match("plain|theirs", n)] == ["plain__peek"]
    assert "theirs" not in await problems(world)

    seen = json.loads(await use(world, "desk__peek", {"X-Downstream-Token": "callers-token"}))
    session = seen["meta"].pop("sayso/sessionId")
    assert await api.history(session)
    assert seen["meta"] == {
        "sayso/agentId": 1,
        "sayso/userId": "web:admin",
        "sayso/tenant": "default",
    }
    assert (seen["env"]["DESK_TOKEN"], seen["env"]["PORT"]) == ("[secret]", "80")
    assert "OPENAI_API_KEY" not in seen["env"]
    assert "'text' is a required property" in await use(world, "desk__say")

    child = await use(world, "desk__spawn")
    assert alive(child) and alive(seen["pid"])
    await world.stop()
    await eventually(lambda: not alive(child) and not alive(seen["pid"]))


async def test_dead_and_slow_servers_say_why_and_cost_only_their_own_tools(
    world, remote, monkeypatch
):
    monkeypatch.setattr(toolbox, "START_SECONDS", 0.1)
    monkeypatch.setattr(stdio, "GRACE_SECONDS", 0.2)
    remote.tokens = set()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        servers = {
            "desk": DESK,
            "absent": {"command": "no-such-program"},
            "dies": {"command": "sh", "args": ["-c", f"echo bad key {API_KEY} >&2; exit 3"]},
            "mute": {"command": "sleep", "args": [300], "start_timeout": "200ms"},
            "slow": {"command": "sleep", "args": [300], "start_timeout": "1h"},
            "closed": {"url": f"http://127.0.0.1:{closed.getsockname()[1]}/mcp"},
            "locked": {"url": remote.url, "headers": {"Authorization": "Bearer wrong"}},
            "astray": {"url": f"{remote.origin}/elsewhere"},
            "off": {"command": "no-such-program", "enabled": False},
        }
        api = await world.start(mcp=servers, guard=ALL)
        await eventually(lambda: "desk__say" in world.engine.config.tools)
        assert await use(world, "desk__say", text="still here") == "still here"
        for name, words in {
            "absent": "no-such-program cannot be started: No such file",
            "dies": "it exited with status 3. Its last output: bad key [secret]",
            "mute": "did not answer in time",
            "slow": "starting",
            "closed": "the connection to 127.0.0.1",
            "locked": "HTTP 401. Check its headers",
            "astray": "HTTP 404",
        }.items():
            await troubled(world, name, words)
        health = (await api.data("GET", "/readyz", token=None))["mcp"]
        assert (health["desk"], health["dies"], "off" in health) == ("ok", "not working", False)


async def test_a_call_that_is_cut_off_is_unknown_and_only_a_repeatable_one_goes_again(
    world, monkeypatch
):
    monkeypatch.setattr(stdio, "MAX_MESSAGE_BYTES", 100_000)
    monkeypatch.setattr(supervisor, "CHECK_SECONDS", 0.5)
    servers = {"desk": DESK | {"trust_hints": True}, "hasty": DESK | {"timeout": "500ms"}}
    api = await world.start(mcp=servers, guard=[allow("*__[!g]*")])
    world.model.on("wait", call("desk__give", content=[]), "done")
    waiting = await api.chat("wait")
    assert "outcome is unknown" in await use(world, "desk__crash")
    await api.decide(waiting)  # An approval outlasts the restart of its server.
    await api.reaches(waiting, "COMPLETED")
    assert calls(world) == ["crash", "give"]
    assert "unknown" not in await use(world, "desk__crash_reading")
    assert calls(world).count("crash_reading") == 3
    assert "outcome is unknown" in await use(world, "desk__say", text="too much")
    assert await use(world, "desk__say", text="half an emoji") == "\ufffd"

    assert "timed out after 0.5 s. Its outcome is unknown" in await use(world, "hasty__hang")

    async def restarted():
        return await use(world, "hasty__say", text="awake") == "awake"

    await eventually(restarted)
    assert calls(world).count("hang") == 1


async def test_over_http_sessions_are_rebuilt_lists_followed_and_tokens_kept_apart(world, remote):
    remote.tokens = {"from-the-settings"}
    entry = {"url": remote.url, "headers": {"Authorization": "Bearer from-the-settings"}}
    await world.start(mcp={"desk": entry | {"forward_token": True}}, guard=ALL)
    mine = {"X-Downstream-Token": "callers-token"}
    assert "callers-token" not in await use(world, "desk__peek", mine)
    await use(world, "desk__peek")
    assert [h.get("X-Downstream-Token") for h in remote.headers] == ["callers-token", None]
    forwarded = [made["_meta"].get("sayso/downstreamToken") for made in remote.desk.calls]
    assert forwarded == ["callers-token", None]

    await use(world, "desk__grow")
    tools = world.engine.config.tools
    await eventually(lambda: "desk__grown" in tools and "desk__say" not in tools)

    remote.sessions.clear()
    assert "did not run" in await use(world, "desk__grown")
    assert await use(world, "desk__grown") == "grown ran"
    assert "outcome is unknown" in await use(world, "desk__crash")
    assert [made["name"] for made in remote.desk.calls[3:]] == ["grown", "crash"]

    await use(world, "desk__grown")
    remote.down = True
    assert "outcome is unknown" in await use(world, "desk__grown")
    await troubled(world, "desk", "HTTP 502")
    await eventually(lambda: "desk__grown" not in tools)
    remote.down = False
    await eventually(lambda: "desk__grown" in tools)
    assert (await problems(world))["desk"] is None


async def test_odd_tools_are_repaired_or_left_out_alone_and_content_is_kept(world, remote):
    nested = {}
    for _ in range(90):
        nested = {"properties": {"a": nested}}
    old = {"properties": {"n": {"type": "number", "minimum": 0, "exclusiveMinimum": True}}}
    remote.desk.tools += [
        {"name": "bare", "description": None, "outputSchema": 7},
        tool("files.read/all", {"properties": {"list": {"type": "array", "title": "List"}}}),
        tool("old", old),
        tool(
            "sloppy", {"properties": {"a": {"required": True, "description": None}}, "type": None}
        ),
        tool("zod", {"properties": {"scale": {"default": "css"}}, "required": ["scale"]}),
        tool("wide", {"properties": {"w": {"pattern": r"^\p{L}+$", "maximum": 10**30}, "b": True}}),
        tool("forced", {"properties": {"force": {"type": "boolean", "default": True}}}),
        tool("remote", {"properties": {"a": {"$ref": f"{remote.origin}/resource"}}}),
        tool("wrong", {"properties": {"a": {"type": "text"}}}),
        tool("listed", {"type": "array"}),
        tool("huge", {"description": "x" * 100_001}),
        tool("deep", nested),
        tool("two\nlines"),
    ]
    rules = [{"tool": "desk__forced", "match": {"force": "true"}, "action": "deny"}, *ALL]
    await world.start(mcp={"desk": {"url": remote.url}}, guard=rules)
    assert await use(world, "desk__bare") == "bare ran"
    shown = offered(world.model.requests[-1])
    assert shown["desk__bare"]["parameters"] == {"type": "object", "properties": {}}
    [renamed] = [name for name in shown if name.startswith("desk__files_read_all")]
    assert shown[renamed]["parameters"]["properties"] == {"list": {"type": "array", "items": {}}}
    assert await use(world, renamed) == "files.read/all ran"
    assert "Invalid arguments: at $.n" in await use(world, "desk__old", n=0)
    assert await use(world, "desk__wide", w="é") == "wide ran"
    assert await use(world, "desk__zod") == "zod ran"
    assert shown["desk__sloppy"]["parameters"] == {"type": "object", "properties": {"a": {}}}
    assert "forbids" in await use(world, "desk__forced")
    assert "leads outside it" in await use(world, "desk__remote", a=1)
    flaws = {name: why for name, why in (await problems(world)).items() if why}
    assert "$.properties.a.type" in flaws["desk__wrong"] and not flaws.keys() & shown.keys()
    assert flaws.keys() == {f"desk__{n}" for n in ("wrong", "listed", "huge", "deep", "two\nlines")}

    Image.new("RGB", (4, 4)).save(png := io.BytesIO(), "PNG")
    picture = base64.b64encode(png.getvalue()).decode()
    content = [
        {"type": "image", "mimeType": "image/webp", "data": picture},
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "inside"}},
        {"type": "resource", "resource": {"uri": "file:///../b", "blob": "AAEC"}},
        {"type": "resource_link", "uri": "desk://c", "name": "c"},
        {"type": "audio", "mimeType": "audio/wav", "data": "a"},
    ]
    told = await use(world, "desk__give", content=content)
    assert all(part in told for part in ("image/png", "inside", "desk://c", "not valid base64"))
    saved = {f.suffix: f.read_bytes() for f in (world.data / "workspaces").rglob("desk-*")}
    assert saved == {".png": png.getvalue(), ".bin": b"\0\1\2"}
    assert pictures(world.model.requests[-1]) == [("image/png", png.getvalue())]
    assert await use(world, "desk__give", content=[], structuredContent={"n": 1}) == '{"n": 1}'
    for text, data, told in [
        ("Found 1.", {"n": 1}, 'Found 1.\n{"n": 1}'),
        ('{ "n": 1 }', {"n": 1}, '{ "n": 1 }'),
        ("Found 1.", {"result": "Found 1."}, "Found 1."),
    ]:
        content = [{"type": "text", "text": text}]
        assert await use(world, "desk__give", content=content, structuredContent=data) == told
    failed = {"content": [{"type": "text", "text": "No such ticket"}], "isError": True}
    assert "No such ticket" in await use(world, "desk__give", **failed)
    assert "not valid MCP. Its outcome is unknown" in await use(world, "desk__give", content=3)


async def test_a_file_is_saved_anew_when_its_earlier_copy_has_been_changed(world):
    await world.start(mcp={"desk": DESK}, guard=ALL)
    blob = {"type": "resource", "resource": {"uri": "file:///b", "blob": "AAEC"}}
    world.model.on("first", call("desk__give", content=[blob]), "done")
    run = await world.api.chat("first")
    [first] = (world.data / "workspaces").rglob("desk-*")
    first.write_bytes(b"changed")
    world.model.on("again", call("desk__give", content=[blob]), "done")
    await world.api.chat("again", run)
    [name] = re.findall(r"desk-[\w-]+\.bin", texts(world.model.requests[-1], "tool")[-1])
    assert (first.with_name(name).read_bytes(), first.read_bytes()) == (b"\0\1\2", b"changed")


async def test_two_hundred_tools_cost_a_request_at_most_twelve_kilobytes(world, remote):
    fields = {f"field_{n}": {"type": "string", "description": "Some words. " * 5} for n in range(8)}
    about = "Does one of the many things that the desk can do. " * 4
    remote.desk.tools = [
        tool(f"manage_the_records_{n}", {"properties": fields}, about) for n in range(198)
    ] + [tool("refundOrder", description="Pay a customer back"), tool("z", description="查询天气")]
    api = await world.start()
    await api.chat("hi")
    without = len(json.dumps(world.model.requests[-1], separators=(",", ":")))
    api = await world.start(mcp={"desk": {"url": remote.url}}, guard=[allow("desk__*")])
    many = " ".join(f"manage_the_records_{n}" for n in range(30))
    steps = [call("load_tools", query=query) for query in (many, "refund the orders", "天气")]
    world.model.on("hi", *steps, call("desk__refundOrder"), "done")
    assert (await api.chat("hi"))["content"] == "done"
    first, filled, found, chinese, last = requests = world.model.requests[1:]
    assert not any(name.startswith("desk") for name in offered(first))
    assert "desk__manage_the_records_0" in offered(filled) and "did not fit" in str(filled)
    assert "desk__refundOrder" in offered(found) and "desk__z" in offered(chinese)
    assert texts(last, "tool")[-1] == "refundOrder ran"
    for request in requests:
        fixed = request | {"messages": request["messages"][:2]}
        assert len(json.dumps(fixed, separators=(",", ":"))) - without <= 12_000


async def test_a_client_metadata_document_stands_in_for_registration(
    world, remote, monkeypatch, capsys
):
    document, callback = "https://127.0.0.1/sayso.json", f"http://127.0.0.1:{world.port}/back"
    remote.tokens, remote.documents = set(), {document: {"redirect_uris": [callback]}}
    oauth = {"client_metadata_url": document, "redirect_uri": callback}
    world.configure(mcp={"desk": {"url": remote.url, "oauth": oauth}})
    monkeypatch.setattr("webbrowser.open", lambda url: urlopen(url).close())
    await asyncio.to_thread(mcp_servers.login, config.load(world.config, {}), "desk", paste=False)
    assert "Signed in to desk." in capsys.readouterr().out


async def test_a_sign_in_is_kept_privately_refreshed_and_masked(world, remote, monkeypatch, capsys):
    remote.tokens = set()
    await world.start(mcp={"desk": {"url": remote.url}}, guard=ALL)
    await troubled(world, "desk", "sayso mcp login desk")
    settings = config.load(world.config, {})
    monkeypatch.setattr("webbrowser.open", lambda url: urlopen(url).close())
    await asyncio.to_thread(mcp_servers.login, settings, "desk", paste=False)
    assert "Signed in to desk. Tools: 8." in capsys.readouterr().out
    assert {path.stat().st_mode & 0o77 for path in (world.data / "mcp").iterdir()} == {0}

    await eventually(lambda: "desk__say" in world.engine.config.tools)
    remote.tokens = set()  # It has expired early.
    assert await use(world, "desk__say", text="once") == "once"
    assert (remote.refreshes, len(remote.desk.calls)) == (1, 1)
    both = f"{min(remote.tokens)} {remote.refresh_token}"
    assert await use(world, "desk__say", text=both) == "[secret] [secret]"

    await asyncio.to_thread(mcp_servers.logout, settings, "desk")
    assert "sayso mcp login desk" in await use(world, "desk__say", text="again")
    assert len(remote.desk.calls) == 2

    def pasted(question):
        link = urlsplit(re.search(r"http\S+", capsys.readouterr().out)[0])
        with contextlib.closing(HTTPConnection(link.netloc)) as browser:
            browser.request("GET", f"{link.path}?{link.query}")
            return f" {browser.getresponse().headers['Location']} "

    monkeypatch.setattr("typer.prompt", pasted)
    await asyncio.to_thread(mcp_servers.login, settings, "desk", paste=True)
    await eventually(lambda: "desk__say" in world.engine.config.tools)
    assert await use(world, "desk__say", text="back") == "back"


async def test_a_server_from_the_console_can_be_signed_in_to_at_its_address_only(
    world, remote, monkeypatch
):
    remote.tokens, path = set(), "/api/v1/settings/mcp/desk"
    api = await world.start(guard=ALL)
    await api.data("POST", path, {"url": remote.url})
    await troubled(world, "desk", "sayso mcp login desk")
    monkeypatch.setattr("webbrowser.open", lambda url: urlopen(url).close())
    settings = await asyncio.to_thread(with_stored_entries, config.load(world.config, {}))
    await asyncio.to_thread(mcp_servers.login, settings, "desk", paste=False)
    await eventually(lambda: "desk__say" in world.engine.config.tools)
    assert await use(world, "desk__say", text="in") == "in"
    async with FakeMcp() as other:
        other.tokens = remote.tokens  # It would let Sayso in, if the token were sent there.
        await api.data("PUT", path, {"url": other.url})
        await troubled(world, "desk", "sayso mcp login desk")
    await api.data("PUT", path, {"url": remote.url})
    assert "Signed out of desk" in (await world.command("mcp", "logout", "desk"))[1]


async def test_the_list_command_shows_tools_and_problems(world):
    rules = [{"tool": "desk__sya", "action": "deny"}, allow("desk__say", txt="*"), allow("desk__*")]
    world.configure(mcp={"desk": DESK, "absent": {"command": "no-such-program"}}, guard=rules)
    status, output = await world.command("mcp", "list")
    assert status == 1 and "  desk__say\n" in output and "absent is not working: no-such" in output
    idle = re.findall(r"guard\[(\d)\].* never matches: (.*)", output)
    assert idle == [("1", "no such tool is offered"), ("2", "it has no argument 'txt'")]


@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_the_sdks_own_server_in_its_newest_protocol_and_over_sse(world, transport):
    sdk = MCPServer("sums", log_level="ERROR")

    @sdk.tool()
    async def add(a: int, b: int, ctx: Context) -> int:
        sdk.add_tool(lambda: 0, name="zero")
        await (
            ctx.session.send_tool_list_changed if transport == "sse" else ctx.notify_tools_changed
        )()
        return a + b

    app, path = (sdk.sse_app(), "sse") if transport == "sse" else (sdk.streamable_http_app(), "mcp")
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, ws="none"))
    serving = asyncio.create_task(server.serve())
    try:
        await eventually(lambda: server.started)
        url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}/{path}"
        await world.start(mcp={"sums": {"url": url, "transport": transport}}, guard=ALL)
        assert await use(world, "sums__add", a=2, b=3) == "5"
        await eventually(lambda: "sums__zero" in world.engine.config.tools)
    finally:
        await world.stop()
        server.should_exit = True
        await serving


async def test_the_model_is_told_where_a_started_server_finds_the_workspace(world):
    im = await world.platform("telegram")
    await world.start(mcp={"desk": DESK, "other": DESK}, guard=ALL)
    world.model.on("write", call("write_file", path="a.txt", content="b"), "Written")
    await im.say(im.admin, "write")
    await im.wait_for(lambda post: post.text == "Written")
    [file] = world.data.glob("workspaces/*/a.txt")
    assert texts(world.model.requests[0], "system")[0].count(str(file.parent)) == 1


async def test_a_tool_that_the_provider_refuses_for_good_is_listed_as_broken(world):
    im = await world.platform("telegram")
    refusal = Reply("Invalid schema for function 'desk__say'", status=400)
    world.model.intercept = lambda request: refusal if "desk__say" in str(request) else None
    await world.start(mcp={"desk": DESK})
    await im.say(im.admin, "hi")
    await im.wait_for(lambda post: post.text == "echo: hi")
    await im.say(im.admin, "/tools")
    listed = await im.wait_for(lambda post: "Tools of" in post.text)
    assert "desk__say: ⚠️ The model default refuses its schema" in listed.text
