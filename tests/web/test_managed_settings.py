"""Models, MCP servers, channels and rules that the operator sets through the API."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from sayso import datadir
from sayso.adapters.models import embedded
from sayso.runtime.core.values import OPERATOR
from tests.fakes.mcp_http import FakeMcp
from tests.fakes.model import API_KEY, FakeModel, Reply, call
from tests.support.api import eventually
from tests.support.team import answer, audited
from tests.support.world import allow, mark

MODELS, MCP, CHANNELS, GUARD = (
    f"/api/v1/settings/{kind}" for kind in ("models", "mcp", "channels", "guard")
)
TOKEN = "desk-token-5be1c07a"


@pytest.fixture
async def other():
    async with FakeModel() as model:
        model.on("hi", "from the other")
        model.on("Call the tool ping now.", call("ping"))
        yield model


@pytest.fixture
async def desk():
    async with FakeMcp() as server:
        server.tokens = {TOKEN}
        server.settings = {"url": server.url, "headers": {"Authorization": f"Bearer {TOKEN}"}}
        yield server


def shell(action, command, **more):
    return {"tool": "shell", "action": action, "match": {"command": command}} | more


async def refusal(api, method, path, body=None, **options):
    envelope = await api.ask(method, path, body, **options)
    return envelope["code"], (envelope["data"] or {}).get("field")


async def listed(api, path):
    return {entry["name"]: entry for entry in await api.data("GET", path)}


async def verdict(api, command, **more):
    body = {"call": {"tool": "shell", "arguments": {"command": command}}} | more
    found = await api.data("POST", "/api/v1/guard/try", body)
    return found["action"], found["rule"]


async def tools(api):
    return {tool["name"] for tool in (await api.data("GET", "/api/v1/tools"))["tools"]}


async def without_channel(world, kind):
    """A platform that the settings file does not have, and the table that would connect it."""
    return await world.platform(kind), world.channels.pop(kind)


@pytest.mark.both_databases
async def test_a_model_answers_at_once_and_after_a_restart_and_its_key_stays_hidden(world, other):
    api = await world.start(models={"default": {"name": "a", "base_url": world.model.url}})
    saved = await api.data("POST", f"{MODELS}/spare", other.settings)
    assert (saved["secrets"], saved["inForce"]) == (["api_key"], True)
    await api.data("PUT", "/api/v1/agents/1", {"model": "spare"})
    for _ in range(2):
        await api.chat("hi")
        await api.chat(f"the key is {API_KEY}")
        assert other.about("the key is [secret]")
        assert world.engine.config.secrets.mask(API_KEY) == "[secret]"
        api = await world.start()
    assert len(other.about("hi")) == 2
    [(actor, facts)] = audited(world, "setting_added")
    assert (actor, facts["name"], facts["secretsSet"]) == ("web:admin", "spare", ["api_key"])
    async with api.request("GET", "/console/models/edit?name=spare") as response:
        page = await response.text()
    stored = world.rows("SELECT * FROM stored_settings")
    assert other.url in page and "encrypted:" in str(stored)
    assert API_KEY not in str([page, stored, await listed(api, MODELS), world.audit_entries()])

    assert await refusal(api, "DELETE", f"{MODELS}/spare") == (409, None)  # The agent uses it.
    await api.data("PUT", "/api/v1/agents/1", {"model": None})
    await api.data("DELETE", f"{MODELS}/spare")
    assert [model["name"] for model in await api.data("GET", "/api/v1/models")] == ["default"]
    assert len(audited(world, "setting_removed")) == 1


async def test_a_key_is_kept_for_its_address_and_never_sent_to_another(world, other):
    api, path = await world.start(), f"{MODELS}/spare"
    await api.data("POST", path, other.settings)
    same, moved = ({"name": "b", "base_url": model.url} for model in (other, world.model))
    assert (await api.data("POST", f"{path}/test", same))["ok"]
    assert (await api.data("PUT", path, same | {"api_key": ""}))["secrets"] == ["api_key"]
    [finding] = (await api.data("POST", f"{path}/test", moved))["findings"]
    assert "refused the API key" in finding["text"]  # It would have accepted the stored one.
    assert (await api.data("PUT", path, moved))["secrets"] == []
    assert (await api.data("PUT", path, same))["secrets"] == []
    assert audited(world, "setting_changed")[1][1]["secretsDiscarded"] == ["api_key"]
    for change in ({"provider": "anthropic"}, {"discardSecrets": True}):
        await api.data("PUT", path, other.settings)
        assert (await api.data("PUT", path, same | change))["secrets"] == []


async def test_a_draft_is_tested_and_its_models_listed_without_storing_or_showing_its_key(
    world, other
):
    api = await world.start(models={"default": {"name": "a", "base_url": world.model.url}})
    other.intercept = lambda _: Reply(f"{API_KEY} may not use this model", status=400)
    other.listed = ["b", "a"]
    assert await api.data("POST", f"{MODELS}/x/available", other.settings) == ["a", "b"]
    found = await api.data("POST", f"{MODELS}/x/test", other.settings)
    assert not found["ok"] and "[secret]" in str(found) and API_KEY not in str(found)
    elsewhere = {"base_url": f"{other.url}/nothing"}
    assert await refusal(api, "POST", f"{MODELS}/x/available", elsewhere) == (400, "base_url")
    assert list(await listed(api, MODELS)) == ["default"]
    assert world.engine.config.secrets.mask(API_KEY) == API_KEY


async def test_the_environments_key_is_not_given_to_an_entry(world, other, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", other.url)
    api = await world.start()
    found = await api.data("POST", f"{MODELS}/x/test", {"name": "a", "base_url": other.url})
    assert "refused the API key" in found["findings"][0]["text"]


async def test_a_server_is_tested_added_switched_off_and_removed(world, desk):
    api, path = await world.start(), f"{MCP}/desk"
    assert not (await api.data("POST", f"{path}/test", {"url": desk.url}))["ok"]
    assert "8 tools" in str(await api.data("POST", f"{path}/test", desk.settings))
    await api.data("POST", path, {"url": desk.url, "headers": f"Authorization: Bearer {TOKEN}"})
    world.model.on("look", call("desk__peek"), "done")
    assert (await api.chat("look"))[
        "approvalId"
    ]  # Its hint that the tool only reads counts for nothing.
    await api.data("POST", f"{GUARD}/peek", {"tool": "desk__peek", "action": "allow"})
    assert (await api.chat("look"))["status"] == "COMPLETED" and len(desk.desk.calls) == 1
    await api.data("POST", f"{GUARD}/typo", {"tool": "desk__pek", "action": "deny"})
    assert "never matches" in (await listed(api, GUARD))["typo"]["problem"]
    assert "guard.peek" in (await api.ask("DELETE", path))["msg"]
    assert (await api.data("PUT", path, {"url": desk.url, "enabled": False}))["secrets"]
    assert "desk__peek" not in await tools(api)
    for each in (f"{GUARD}/peek", f"{GUARD}/typo", path):
        await api.data("DELETE", each)
    assert await listed(api, MCP) == {}


@pytest.mark.parametrize("kind", ["telegram", "slack", "discord"])
async def test_a_channel_is_tested_claimed_changed_and_removed(world, kind):
    im, table = await without_channel(world, kind)
    api, path = await world.start(), f"{CHANNELS}/chat"
    assert (await api.data("POST", f"{path}/test", im.settings))["findings"][0]["status"] == "ok"
    await api.data("POST", path, im.settings)
    await im.connected()
    code = (await listed(api, CHANNELS))["chat"]["claimCode"]
    assert "now this bot's admin" in await answer(im, im.admin, code)
    shown = (await listed(api, CHANNELS))["chat"]["values"]
    assert not any("token" in key for key in shown)
    await api.data("PUT", path, shown | {"allow": ", ".join(table["allow"])})
    assert "echo" in await answer(im, im.member, "hello")
    moved = shown | {"api_base": world.model.url}
    assert (await refusal(api, "PUT", path, moved))[1].endswith("token")
    await api.data("DELETE", path)
    await eventually(lambda: not im.online)


async def test_rules_take_effect_in_their_order_and_never_loosen_the_files(world):
    api = await world.start(guard=[shell("deny", "rm *"), allow("shell", command="echo *")])
    await api.data("POST", f"{GUARD}/all", shell("allow", "*"))
    assert [await verdict(api, c) for c in ("ls", "ls; rm x")] == [("allow", 3), ("deny", 1)]
    draft = shell("deny", "echo *")
    assert await verdict(api, "echo a", rule=draft) == ("allow", 2)  # The rule `all` comes first.
    assert await verdict(api, "echo a", rule=draft | {"position": 1}) == ("deny", 3)
    assert await verdict(api, "echo a") == ("allow", 2)

    world.model.on("go", call("shell", command="touch ran"), "done")
    await api.data("POST", f"{GUARD}/touch", shell("deny", "touch *", position=1))
    await api.chat("go")
    assert not list(world.data.glob("workspaces/*/ran"))
    await api.data("PUT", f"{GUARD}/touch", shell("deny", "touch *", position=2))
    await api.chat("go")
    assert list(world.data.glob("workspaces/*/ran"))
    rules = [(r["name"], r["source"], r["number"]) for r in await api.data("GET", GUARD)]
    assert rules == [
        ("1", "file", 1),
        ("2", "file", 2),
        ("all", "console", 3),
        ("touch", "console", 4),
    ]


async def test_an_open_request_meets_a_rule_that_was_added_meanwhile(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    run = await api.chat("go")
    await api.data("POST", f"{GUARD}/none", {"tool": "shell", "action": "deny"})
    await api.decide(run)
    await api.reaches(run, "COMPLETED")
    assert world.marks("m") == 0


async def test_what_the_console_may_not_set_is_refused_at_its_field(world, desk):
    im = await world.platform("telegram")
    _, slack = await without_channel(world, "slack")
    scoped = shell("deny", "rm *", person=f"telegram:{im.member}")
    api = await world.start(mcp={"desk": desk.settings}, guard=[scoped])
    url, server = world.model.url, {"url": f"{desk.origin}/second"}
    model, ask = {"base_url": url}, {"tool": "shell", "action": "ask"}
    cases = [
        ("models/default", model, "entry"),
        ("models/DEFAULT", model, "entry"),
        ("models/a b", model, "entry"),
        ("models/a", {"provider": "embedded", "name": "a.gguf"}, "provider"),
        ("models/a", {"provider": ["openai"]}, "provider"),
        ("models/a", {"name": "needs-a-key"}, "api_key"),
        ("models/a", model | {"api_key": "${OPENAI_API_KEY}"}, "api_key"),
        ("models/a", model | {"API_KEY": "in-other-letters"}, "API_KEY"),
        ("models/a", {"base_url": url.replace("//", "//me:password@")}, "base_url"),
        ("models/a", {"base_url": f"{url}?api_key=12345678"}, "base_url"),
        ("models/a", {"base_url": "nowhere"}, "base_url"),
        ("models/a", model | {"fallback": "gone"}, "fallback"),
        ("models/a", model | {"price.input": 1}, "price.output"),
        ("models/a", model | {"headers": "no separator"}, "headers"),
        ("models/a", model | {"parameters": {"a": "x" * 20_000}}, None),
        ("models/a", model | {"max_tokens": 10**30}, None),
        ("mcp/a", {"command": "true"}, "command"),
        *(("mcp/a", server | {key: True}, key) for key in ("trust_hints", "forward_token", "cwd")),
        ("mcp/a", {"enabled": False}, "url"),
        ("mcp/a", {"url": "http://127.0.0.1:99999/"}, "url"),
        ("mcp/a", server | {"headers": {"Authorization": "Bearer ${token}"}}, "headers"),
        ("mcp/a", {"url": f"{desk.url}/?again"}, "url"),
        ("mcp/desk", server, "entry"),
        ("mcp/desk__say", server, "entry"),
        ("channels/a", {"type": "plugin"}, "type"),
        ("channels/a", im.settings, "token"),
        ("channels/a", im.settings | {"token": "2:second-bot"}, "type"),
        ("channels/a", slack | {"admins": ["*"]}, "admins"),
        ("channels/a", slack | {"admins": ["group:ops"]}, "admins"),
        ("channels/a", slack | {"chats": {"C1": {"workspace": "site"}}}, "chats"),
        ("channels/sso", slack, "entry"),
        ("guard/a", ask | {"approvers": "sso:ops"}, None),
        ("channels/web", slack, "entry"),
        ("channels/Web", slack, "entry"),  # The file's rules for `web` would cover its people.
        ("channels/telegram", slack, "entry"),
        ("guard/a", {"tool": "shel", "action": "allow"}, "tool"),
        ("guard/a", ask | {"match": "comand=ls"}, "match"),
        ("guard/a", ask | {"approvers": "nobody"}, "approvers"),
        ("guard/a", ask | {"approvers": "web:ann", "quorum": 2}, "quorum"),
        ("guard/a", ask | {"escalate.after": "1m"}, "escalate.to"),
        ("guard/a", ask | {"channel": "gone"}, "channel"),
    ]
    for path, body, field in cases:
        found = await refusal(api, "POST", f"/api/v1/settings/{path}", body)
        assert found == (400, field), (path, body)
    for method in ("PUT", "DELETE"):
        assert await api.code(method, f"{MODELS}/default", model) == 409
    assert world.rows("SELECT * FROM stored_settings") == []


async def test_a_pattern_keeps_a_variable_as_it_was_typed(world, monkeypatch):
    monkeypatch.setenv("PLACE", "there")
    api = await world.start()
    await api.data("POST", f"{GUARD}/a", shell("deny", "ls ${PLACE}"))
    assert [(await verdict(api, f"ls {x}"))[0] for x in ("${PLACE}", "there")] == ["deny", "ask"]


@pytest.mark.both_databases
async def test_an_outdated_change_is_refused_and_of_two_at_once_only_one_wins(world):
    api, path = await world.start(), f"{GUARD}/a"
    first = {"If-Match": (await api.data("POST", path, shell("deny", "a")))["version"]}
    assert await refusal(api, "POST", path, shell("deny", "b")) == (409, "entry")
    changes = (api.code("PUT", path, shell("deny", c), headers=first) for c in "bc")
    assert sorted(await asyncio.gather(*changes)) == [200, 412]
    assert await api.code("DELETE", path, headers=first) == 412
    await api.data("DELETE", path)
    assert await api.code("PUT", path, shell("deny", "d"), headers=first) == 404


@pytest.mark.parametrize("how", ["restart", "reload"])
async def test_entries_that_no_longer_fit_the_file_stop_nothing_and_loosen_nothing(
    world, other, how
):
    both = dict.fromkeys(("default", "spare"), world.model.settings)
    api = await world.start(models=both, groups={"ops": ["web:admin"]}, guard=[allow("shell")])
    await api.data("POST", f"{MODELS}/mine", other.settings)
    await api.data("POST", f"{MODELS}/second", other.settings | {"fallback": "spare"})
    await api.data("POST", f"{GUARD}/ops", shell("ask", "rm *", approvers=["group:ops"]))
    world.configure(models=dict.fromkeys(("default", "mine"), world.model.settings), groups={})
    await (world.start() if how == "restart" else world.gateway.settings.reload(OPERATOR))
    found = await listed(api, MODELS) | await listed(api, GUARD)
    assert [(found[n]["inForce"], found[n]["problem"][:9]) for n in ("mine", "second", "ops")] == [
        (False, "The name "),
        (True, "fallback:"),
        (True, "approvers"),
    ]
    assert await verdict(api, "rm x") == ("ask", 2)
    world.model.on("go", call("shell", command="rm x"), "done")
    await api.chat("go")
    assert not [e for e in world.audit_entries() if e["kind"] == "execution"]
    await api.data("POST", f"{GUARD}/new", shell("deny", "a"))  # Other changes still work.
    await api.data("DELETE", f"{MODELS}/mine")
    assert (await world.gateway.settings.status(OPERATOR)).changed == []


async def test_a_server_that_a_rule_of_the_file_names_cannot_be_removed(world, desk):
    api = await world.start()
    await api.data("POST", f"{MCP}/desk", desk.settings)
    api = await world.start(guard=[{"tool": "desk__say", "action": "deny"}])

    async def is_connected():
        return "desk__say" in await tools(api)

    await eventually(is_connected)
    assert "guard[1]" in (await api.ask("DELETE", f"{MCP}/desk"))["msg"]
    assert "desk" in await listed(api, MCP)


async def test_without_any_model_the_gateway_starts_and_takes_one(world, other, monkeypatch):
    monkeypatch.setattr(embedded, "PACKAGES", ("a_package_that_is_absent",))
    api = await world.start(models={})
    assert "No model is set up yet" in json.dumps(await failed(api))
    await api.data("POST", f"{MODELS}/default", other.settings)
    assert (await api.chat("hi"))["status"] == "COMPLETED"
    await world.start()
    assert "Model: fake (openai)" in world.said
    await api.data("DELETE", f"{MODELS}/default")
    assert "No model is set up yet" in json.dumps(await failed(api))


async def failed(api):
    return await api.reaches(await api.submit("hi"), "FAILED")


async def test_the_commands_know_the_consoles_entries(world, other):
    api = await world.start()
    world.model.on("Call the tool ping now.", call("ping"))
    world.model.on("go", call("shell", command="rm x"), "done")
    await api.chat("go")
    await api.data("POST", f"{GUARD}/no-rm", shell("deny", "rm *"))
    await api.data("POST", f"{MODELS}/spare", other.settings | {"api_key": "sk-mistyped-012345"})
    _, output = await world.command("guard", "explain", "shell", "command=rm x")
    assert "DENY" in output and "rule 1, no-rm in the console" in output
    cases = world.folder / "cases.toml"
    cases.write_text('[[call]]\ntool = "shell"\narguments.command = "rm x"\nexpect = "deny"\n')
    assert (await world.command("guard", "test", cases))[0] == 0
    assert "now deny" in (await world.command("guard", "replay"))[1]
    status, output = await world.command("doctor")
    assert status == 1 and "Set in the console: models.spare, guard.no-rm." in output
    assert "refused the API key" in output


async def test_a_lost_key_stops_the_start_until_the_secrets_are_given_up(world, other):
    await (await world.start()).data("POST", f"{MODELS}/spare", other.settings)
    await world.stop()
    (world.data / datadir.KEY_FILE).unlink()
    with pytest.raises(datadir.CannotStart, match="reset-key"):
        await world.start()
    assert "api_key of models.spare" in (await world.command("reset-key"))[1]
    spare = (await listed(await world.start(), MODELS))["spare"]
    assert (spare["secrets"], spare["values"]["base_url"]) == ([], other.url)


async def test_a_backup_has_the_entries_and_a_restore_keeps_later_changes(world, other):
    api, backup = await world.start(), world.folder / "backup.tar.gz"
    await api.data("POST", f"{MODELS}/spare", other.settings)
    await api.data("POST", f"{GUARD}/old", shell("allow", "*"))
    assert (await world.command("backup", backup))[0] == 0
    await api.data("DELETE", f"{GUARD}/old")
    await api.data("POST", f"{GUARD}/new", shell("deny", "*"))
    await world.stop()
    assert "stay as they were last changed" in (await world.command("restore", backup))[1]
    assert list(await listed(await world.start(), GUARD)) == ["new"]
    await world.stop()
    (world.data / "sayso.db").unlink()
    assert "models.spare, guard.old" in (await world.command("restore", backup))[1]
    assert (await listed(await world.start(), MODELS))["spare"]["secrets"] == ["api_key"]


async def test_anthropics_models_are_listed_with_its_headers_and_no_redirect_is_followed(world):
    async def models(request):
        if (
            request.headers.get("X-Api-Key") != API_KEY
            or "anthropic-version" not in request.headers
        ):
            raise web.HTTPUnauthorized
        return web.json_response({"data": [{"id": "claude"}]})

    async def moved(request):
        raise web.HTTPFound("/v1/models")

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.get("/moved/v1/models", moved)])
    api, path = await world.start(), f"{MODELS}/x/available"
    async with TestServer(app, host="127.0.0.1") as server:
        table = {"provider": "anthropic", "base_url": str(server.make_url("/")), "api_key": API_KEY}
        assert await api.data("POST", path, table) == ["claude"]
        assert await refusal(api, "POST", path, table | {"api_key": "a"}) == (400, "api_key")
        elsewhere = {"base_url": str(server.make_url("/moved"))}
        assert await refusal(api, "POST", path, table | elsewhere) == (400, "base_url")
