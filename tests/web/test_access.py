"""Every route, tried by every role and by another tenant."""

import itertools
import math
import re

from sayso.runtime.admin import pairing
from sayso.runtime.core.records import PersonalSecret
from sayso.runtime.core.values import Address, Person
from sayso.web.app import create_app
from tests.fakes.model import call
from tests.support.api import Api
from tests.support.openapi import Contract
from tests.support.team import client
from tests.support.world import mark

MINE = "owners-own-words"
SESSION = "/v1/chatbot/{agent}/sessions/{session}"
RESTING = "/v1/chatbot/{agent}/sessions/{resting}"
HOOK = {"prompt": MINE, "webhook": True}
HI = {"role": "user", "content": "hi"}
CALLERS = ("nobody", "foreign", "member", "approver", "owner", "admin", "operator")
# The status for each caller. `foreign` is another tenant's admin, and `owner` the member whose
# things the route is about.
OPEN = (200, 200, 200, 200, 200, 200, 200)
SIGNED_IN = (401, 200, 200, 200, 200, 200, 200)
TENANT = (401, 404, 200, 200, 200, 200, 200)
OWN = (401, 404, 404, 404, 200, 200, 200)
OWN_ALONE = (401, 404, 404, 404, 200, 403, 403)
ADMINS = (401, 200, 403, 403, 403, 200, 200)  # Each within their own tenant.
TENANTS_ADMINS = (401, 404, 403, 403, 403, 200, 200)
NAMED_TENANTS = (401, 403, 403, 403, 403, 200, 200)  # Its admins.
ASKER = (401, 404, 404, 403, 200, 403, 403)
DECIDERS = (401, 404, 404, 200, 403, 200, 200)
OPERATOR = (401, 403, 403, 403, 403, 403, 200)
RULE = {"tool": "forget", "action": "deny"}
EVERYONES_PAGES = (
    "approvals conversations runs schedules agents models tools skills knowledge grants memory "
    "usage account"
)
OPERATORS_PAGES = "rules rules/edit models/edit connections/server connections/channel"
ADMINS_PAGES = "agents/new connections people tokens audit"

ROUTES = [
    ("GET /healthz", None, OPEN),
    ("GET /readyz", None, OPEN),
    ("GET /openapi.json", None, SIGNED_IN),
    ("GET /metrics", None, (401, 403, 403, 403, 403, 403, 200)),
    ("GET /static/base.css", None, OPEN),
    ("GET /login", None, (401,) * 7),  # These two take no bearer token.
    ("POST /api/v1/hooks/{schedule}", None, (401,) * 7),
    ("POST /api/v1/channels/telegram/events", None, (404,) * 7),  # It polls.
    # Without `[sso]` these do not exist. `test_single_sign_on.py` tries them with it.
    ("GET /login/sso", None, (404,) * 7),
    ("GET /login/sso/callback", None, (404,) * 7),
    ("POST /logout", None, SIGNED_IN),
    ("GET /?session={session}", None, OWN),
    *((f"GET /console/{name}", None, SIGNED_IN) for name in EVERYONES_PAGES.split()),
    *((f"GET /console/{name}", None, ADMINS) for name in ADMINS_PAGES.split()),
    ("GET /console/search?q={run}", None, SIGNED_IN),
    ("GET /console/search?q=own-words", None, SIGNED_IN),
    ("GET /console/approvals/{approval}/edit", None, DECIDERS),
    ("GET /console/runs/{run}", None, OWN),
    ("GET /console/runs/{call}", None, TENANTS_ADMINS),
    ("GET /console/agents/{agent}", None, TENANT),
    ("GET /console/schedules/{schedule}", None, OWN),
    ("GET /console/settings", None, NAMED_TENANTS),
    ("GET /api/v1/settings", None, NAMED_TENANTS),
    ("POST /api/v1/settings/reload", None, NAMED_TENANTS),
    ("GET /api/v1/models", None, SIGNED_IN),
    ("POST /api/v1/models/test", {"name": "default"}, NAMED_TENANTS),
    ("PUT /api/v1/models/default", {"name": "default"}, NAMED_TENANTS),
    *((f"GET /console/{name}", None, OPERATOR) for name in OPERATORS_PAGES.split()),
    ("GET /api/v1/settings/guard", None, OPERATOR),
    ("POST /api/v1/settings/guard/{name}", RULE, OPERATOR),
    ("PUT /api/v1/settings/guard/{rule}", RULE, OPERATOR),
    ("DELETE /api/v1/settings/guard/{rule}", None, OPERATOR),
    ("POST /api/v1/settings/models/a/test", {"base_url": "{model_url}"}, OPERATOR),
    ("POST /api/v1/settings/models/a/available", {"base_url": "{model_url}"}, OPERATOR),
    ("POST /api/v1/guard/try", {"call": {"tool": "current_time"}}, OPERATOR),
    ("POST /api/v1/audit/verify", None, NAMED_TENANTS),
    ("GET /page/feed?session={session}", None, OWN),
    ("GET /page/turns-before/{run}", None, OWN),
    ("GET /api/v1/agent-types", None, SIGNED_IN),
    ("GET /api/v1/agents", None, SIGNED_IN),
    ("POST /api/v1/agents", {"name": "{name}"}, ADMINS),
    ("GET /api/v1/agents/{agent}", None, TENANT),
    ("PUT /api/v1/agents/{spare}", {"icon": "x"}, TENANTS_ADMINS),
    ("DELETE /api/v1/agents/{spare}", None, TENANTS_ADMINS),
    ("GET /api/v1/agents/{agent}/state?sessionId={session}", None, OWN),
    ("GET /api/v1/agents/{agent}/chat/stream?message=hi", None, TENANT),
    ("GET /api/v1/agents/{agent}/usage", None, TENANT),
    ("POST /api/v1/agents/{agent}/usage/extend", {"person": "{spent}"}, TENANTS_ADMINS),
    ("GET /api/v1/agents/{agent}/knowledge", None, TENANT),
    ("GET /api/v1/agents/{agent}/knowledge/search?query=a", None, TENANT),
    ("PUT /api/v1/agents/{agent}/knowledge/documents/{name}.txt", "words", TENANTS_ADMINS),
    ("DELETE /api/v1/agents/{agent}/knowledge/documents/{document}", None, TENANTS_ADMINS),
    ("GET /v1/models", None, SIGNED_IN),
    ("GET /v1/models/{model}", None, TENANT),
    ("POST /v1/chat/completions", {"model": "{model}", "messages": [HI]}, TENANT),
    (f"POST {SESSION}/chat", {"content": "hi"}, OWN_ALONE),
    (f"GET {SESSION}/messages", None, OWN),
    ("GET /api/v1/sessions", None, SIGNED_IN),
    ("GET /v1/chatbot/{agent}/sessions", None, SIGNED_IN),
    (f"GET {SESSION}", None, OWN),
    (f"PUT {SESSION}", {"title": MINE}, OWN),
    (f"POST {SESSION}/title", None, OWN_ALONE),
    (f"DELETE {SESSION}", None, OWN),
    ("GET /api/v1/search?query=own-words", None, SIGNED_IN),
    ("GET /api/v1/plans/{plan}", None, OWN),
    ("POST /api/v1/stream-tickets", {"path": f"{SESSION}/trace"}, SIGNED_IN),
    (f"GET {SESSION}/diff", None, OWN),
    ("POST /v1/chatbot/1/sessions/{changed}/undo", None, OWN),
    (f"GET {SESSION}/trace", None, OWN),
    (f"GET {SESSION}/sse/connect", None, OWN),
    (f"POST {RESTING}/cancel", None, OWN),
    (f"POST {RESTING}/steer", {"content": "more"}, OWN),
    ("GET /api/v1/runs/{run}", None, OWN),
    ("GET /api/v1/runs/{run}/files/0", None, OWN),
    ("GET /api/v1/runs/{run}/attachments/0", None, OWN),
    ("POST /api/v1/runs/{blocked}/recover", {"action": "abandon"}, DECIDERS),
    ("POST /api/v1/runs/{limited}/continue", None, OWN_ALONE),
    ("POST /api/v1/runs/{last}/retry", None, OWN_ALONE),
    ("GET /api/v1/approvals", None, SIGNED_IN),
    ("POST /api/v1/approvals/{approval}/edit", {"arguments": {"command": "true"}}, DECIDERS),
    ("POST /api/v1/approvals/{approval}/deny", None, DECIDERS),
    ("POST /api/v1/approvals/{question}/answer", {"answer": "a"}, ASKER),
    ("GET /api/v1/grants", None, SIGNED_IN),
    ("DELETE /api/v1/grants/{grant}", None, (401, 404, 404, 200, 200, 200, 200)),
    ("GET /api/v1/tools", None, SIGNED_IN),
    ("GET /api/v1/connections", None, SIGNED_IN),
    ("DELETE /api/v1/connections/{connection}", None, (401, 404, 404, 404, 200, 404, 404)),
    ("GET /api/v1/private-messages", None, SIGNED_IN),
    ("DELETE /api/v1/private-messages/{private}", None, (401, 404, 404, 404, 200, 404, 404)),
    # Only a link or a sign-in that is under way opens these. `test_connections.py` has both.
    ("GET /connect/unknown", None, (404,) * 7),
    ("POST /connect/unknown", None, (404,) * 7),
    ("GET /connect/unknown/callback", None, (403,) * 7),
    ("GET /connect/requests/{approval}", None, (401, 404, 404, 404, 404, 404, 404)),
    ("GET /api/v1/memory", None, SIGNED_IN),
    ("DELETE /api/v1/memory/{fact}", None, (401, 404, 404, 404, 200, 404, 404)),
    ("GET /api/v1/schedules", None, SIGNED_IN),
    ("POST /api/v1/schedules", HOOK | {"sessionId": "{session}"}, OWN_ALONE),
    ("POST /api/v1/schedules/preview", {"time": "09:00"}, SIGNED_IN),
    ("GET /api/v1/schedules/{schedule}", None, OWN),
    ("PUT /api/v1/schedules/{schedule}", {"groupBy": "groupKey"}, OWN_ALONE),
    ("POST /api/v1/schedules/{schedule}/run", None, OWN),
    ("GET /api/v1/schedules/{schedule}/deliveries", None, OWN),
    ("POST /api/v1/schedules/{schedule}/pause", None, OWN),
    ("POST /api/v1/schedules/{schedule}/resume", None, OWN),
    ("POST /api/v1/schedules/{schedule}/secret", None, OWN_ALONE),
    ("DELETE /api/v1/schedules/{schedule}", None, OWN),
    ("GET /api/v1/unanswered", None, ADMINS),
    ("GET /api/v1/outbox", None, ADMINS),
    ("POST /api/v1/outbox/{post}/retry", None, TENANTS_ADMINS),
    ("DELETE /api/v1/outbox/{post}", None, TENANTS_ADMINS),
    ("GET /api/v1/audit", None, ADMINS),
    ("GET /api/v1/audit/search", None, ADMINS),
    ("GET /api/v1/audit/export", None, ADMINS),
    ("GET /api/v1/usage?by=person", None, SIGNED_IN),
    ("GET /api/v1/usage?by=agent", None, ADMINS),
    ("GET /api/v1/usage/export?by=person", None, SIGNED_IN),
    ("GET /api/v1/tokens", None, ADMINS),
    ("POST /api/v1/tokens", {"user": "{name}", "tenant": "default"}, NAMED_TENANTS),
    ("DELETE /api/v1/tokens/{token}", None, TENANTS_ADMINS),
    ("POST /api/v1/login-links", None, SIGNED_IN),
    ("POST /api/v1/link", {"code": "{join}"}, TENANT),
    ("GET /api/v1/people", None, ADMINS),
    ("GET /api/v1/people/web:owner", None, ADMINS),
    ("PUT /api/v1/people/{person}/role", {"role": "approver"}, (401, 409, 403, 403, 403, 200, 200)),
    ("PUT /api/v1/people/telegram:{name}/access", None, (401, 400, 403, 403, 403, 200, 200)),
    ("DELETE /api/v1/people/{person}/access", None, ADMINS),
    ("DELETE /api/v1/people/{person}", None, ADMINS),
    ("PUT /api/v1/people/{person}/link", {"account": "web:{name}"}, ADMINS),
    ("DELETE /api/v1/people/{linked}/link", None, TENANTS_ADMINS),
    ("GET /api/v1/pairings", None, ADMINS),
    ("POST /api/v1/pairings/{code}/refuse", None, TENANTS_ADMINS),
]  # fmt: skip


class Things:
    """What the routes are about, all in the tenant `default`. Each is made when first named."""

    def __init__(self, world, owner):
        self.world, self.api, self.owner = world, world.api, owner
        self.made, self._numbers = {}, itertools.count(1)
        world.model.on(MINE, call("send_file", path="a.txt"), "done")
        world.model.on("ask", mark(MINE), "done")
        world.model.on("grant", mark(f"{MINE}-granted"), "done")
        world.model.on("question", call("ask_user", question=MINE), "done")
        world.model.on("note", call("remember", fact=MINE), "done")

    async def fill(self, template):
        if isinstance(template, dict):
            return {key: await self.fill(value) for key, value in template.items()}
        if not isinstance(template, str):
            return template
        for name in re.findall(r"{(\w+)}", template):
            if name not in self.made:
                self.made[name] = await getattr(self, name)()
        return template.format(**self.made)

    async def name(self):
        return f"name{next(self._numbers)}"

    async def agent(self):
        return 1

    async def spare(self):
        return (await self.api.data("POST", "/api/v1/agents", {"name": await self.name()}))["id"]

    async def model(self):
        return (await self.api.data("POST", "/api/v1/agents", {"name": await self.name()}))["name"]

    async def model_url(self):
        return self.world.model.url

    async def rule(self):
        await self.api.data("POST", f"/api/v1/settings/guard/{(name := await self.name())}", RULE)
        return name

    async def document(self):
        await self.api.data("PUT", "/api/v1/agents/1/knowledge/documents/a.txt", "words")
        return "a.txt"

    async def session(self):
        return (await self.owner.chat(f"about {MINE}"))["sessionId"]

    async def last(self):
        return (await self.owner.chat(f"about {MINE}"))["runId"]

    async def run(self):
        path = self.world.folder / "site" / "a.txt"
        path.write_text(MINE)
        file = {"name": "b.txt", "data": "YQ=="}
        await self.api.data("PUT", "/api/v1/agents/1", {"workspace": "site"})
        run = await self.owner.chat(MINE, workspace="site")
        attached = await self.owner.chat("hi", attachments=[file])
        # One run with both, since a message with files does not match the model's script.
        self.world.rows(
            f"UPDATE runs SET attachments = (SELECT attachments FROM runs "
            f"WHERE id = '{attached['runId']}') WHERE id = '{run['runId']}'"
        )
        return run["runId"]

    async def call(self):
        run = (await self.owner.chat(f"about {MINE}"))["runId"]
        where = f"type = 'model_call' AND run_id = '{run}'"
        return f"{run}/calls/{self.world.rows(f'SELECT seq FROM events WHERE {where}')[0][0]}"

    async def plan(self):
        self.world.model.on("plan it", call("create_plan", steps=[MINE, "more"]))
        return (await self.owner.chat("plan it", command="plan"))["plan"]["planId"]

    async def changed(self):
        await self.api.decide(run := await self.owner.chat("ask"))
        return (await self.api.reaches(run, "COMPLETED"))["sessionId"]

    async def resting(self):
        return (await self.owner.chat("ask"))["sessionId"]

    async def approval(self):
        return (await self.owner.chat("ask"))["approvalId"]

    async def question(self):
        return (await self.owner.chat("question"))["approvalId"]

    async def blocked(self):
        run = await self.owner.chat("ask", agent=(agent := await self.spare()))
        await self.api.data("PUT", f"/api/v1/agents/{agent}", {"systemPrompt": "Changed."})
        await self.api.decide(run)
        return (await self.api.reaches(run, "RECOVERY_BLOCKED"))["runId"]

    async def limited(self):
        run = (await self.owner.chat("hi"))["runId"]
        self.world.rows(
            f"UPDATE runs SET finish_reason = 'MAX_ITERATIONS_REACHED' WHERE id = '{run}'"
        )
        return run

    async def grant(self):
        await self.api.decide(run := await self.owner.chat("grant"), grant="session")
        await self.api.reaches(run, "COMPLETED")
        return (await self.owner.data("GET", "/api/v1/grants"))[-1]["id"]

    async def fact(self):
        await self.owner.chat("note")
        return (await self.owner.data("GET", "/api/v1/memory"))[0]["id"]

    async def connection(self):
        await self._personal_secret("tickets", "tokens")
        return "tickets"

    async def private(self):
        return await self._personal_secret("", "message")

    async def _personal_secret(self, service, kind):
        row = PersonalSecret(
            tenant="default",
            person_id="web:owner",
            service=service,
            kind=kind,
            key=await self.name(),
            value=self.world.engine.config.cipher.encrypt("a secret"),
            created_at=1,
            expires_at=math.inf,
        )
        await self.world.engine.write(lambda work: work.tx.personal_secrets.add(row))
        return row.key

    async def schedule(self):
        return (await self.owner.data("POST", "/api/v1/schedules", HOOK))["scheduleId"]

    async def post(self):
        await self.world.engine.write(lambda work: work.post(Address("gone", "1"), MINE))
        self.world.rows("UPDATE outbox SET status = 'dead' WHERE lane LIKE 'gone/%'")
        return self.world.rows("SELECT max(id) FROM outbox WHERE status = 'dead'")[0][0]

    async def _someone(self):
        self.someone = await client(self.world, name := f"{MINE}-{await self.name()}")
        return f"web:{name}"

    async def token(self):
        await self._someone()
        return self.someone.token_id

    async def person(self):
        return await self._someone()

    async def spent(self):
        person = await self._someone()
        await self.someone.chat("hi")
        self.world.rows(f"UPDATE spending SET tokens = 90000000 WHERE holder = '{person}'")
        return person

    async def linked(self):
        person, other = await self._someone(), {"account": await self._someone()}
        await self.api.data("PUT", f"/api/v1/people/{person}/link", other)
        return person

    async def join(self):
        await self._someone()
        return (await self.someone.data("POST", "/api/v1/link"))["code"]

    async def code(self):
        user = self.world.platforms[0].user(200 + next(self._numbers))
        person, address = Person("telegram", user, MINE), Address("telegram", user, private=True)
        told = await self.world.engine.write(lambda work: pairing.request(work, person, address))
        return told.split("`")[1]


async def attempt(who, method, path, body):
    async with who.request(method, path, body) as response:
        endless = response.content_type == "text/event-stream"
        return response.status, response.content_type, "" if endless else await response.text()


async def test_each_caller_gets_what_the_table_says(world):
    await world.platform("telegram")
    (world.folder / "site").mkdir()
    api = await world.start(workspaces={"site": {"path": "site"}})
    callers = {name: await client(world, name) for name in ("member", "owner")} | {
        "nobody": Api(api.http, api.url, None),
        # Its user has the owner's name, which must count for nothing.
        "foreign": await client(world, "owner", "admin", "acme"),
        "approver": await client(world, "approver", "approver"),
        "admin": await client(world, "boss", "admin"),
        "operator": api,
    }
    things, wrong = Things(world, callers["owner"]), []
    contract = await Contract.of(api)
    # So that every listing has something to leak.
    await things.fill("{approval} {grant} {fact} {schedule} {post} {token} {code} {spare}")
    for route, body, statuses in ROUTES:
        for name, expected in zip(CALLERS, statuses, strict=True):
            method, path = (await things.fill(route)).split()
            status, kind, text = await attempt(callers[name], method, path, await things.fill(body))
            wrong += [(route, fault) for fault in contract.faults(method, path, status, kind, text)]
            if status != expected or (name in CALLERS[:3] and method == "GET" and MINE in text):
                wrong.append((route, name, status, text[:200]))
            if name == "foreign" and "{person}" in route:  # It reached only its own tenant.
                assert await things.someone.code("GET", "/api/v1/agents") == 200
            if status == 200 and method != "GET":
                for used in re.findall(r"{(\w+)}", f"{route} {body}"):
                    things.made.pop(used, None)
    assert not wrong, "\n".join(map(str, wrong))


async def test_the_table_has_every_route(world):
    await world.start()
    routes = create_app(world.engine, "token").url_map
    adapter, tried = routes.bind("localhost"), set()
    for route, _, _ in ROUTES:
        route = route.replace("{call}", "1/calls/1")
        method, path = re.sub(r"{\w+}", "1", route).partition("?")[0].split()
        tried.add((method, adapter.match(path, method, return_rule=True)[0].rule))
    served = {(m, rule.rule) for rule in routes.iter_rules() for m in rule.methods}
    assert {(m, rule) for m, rule in served if m not in ("HEAD", "OPTIONS")} == tried
