"""The `http_request` tool, which needs no sandbox."""

import itertools

import pytest

from tests.fakes.model import call, texts
from tests.fakes.site import TOKEN
from tests.support.world import allow

_numbers = itertools.count()


@pytest.fixture
async def site(serve):
    return await serve(address="127.0.0.1")


async def request(world, url, agent=1, **arguments):
    """Return the run, and the result that the model saw."""
    message = f"job {next(_numbers)}"
    world.model.on(message, call("http_request", url=url, **arguments), "done")
    run = await world.api.chat(message, agent=agent)
    return run, "".join(texts(world.model.requests[-1], "tool"))


def is_offered(world):
    return "http_request" in [t["function"]["name"] for t in world.model.requests[-1]["tools"]]


async def test_it_asks_and_then_sends_the_call_once_with_its_credential(world, site):
    api = await world.start(credentials={"tickets": site.credential(description="Our tickets")})
    run, _ = await request(world, f"{site.url}/api/new", method="post", body='{"a": "é"}')
    [card] = await api.pending()
    assert card["summary"] == f"Send POST to {site.url}/api/new with the credential tickets."
    assert site.seen == [] and "Our tickets" in texts(world.model.requests[-1], "system")[0]
    await api.decide(run)
    await api.reaches(run, "COMPLETED")
    [seen] = site.seen
    assert (seen.method, seen.body.decode(), seen.token) == (
        "POST",
        '{"a": "é"}',
        f"Bearer {TOKEN}",
    )
    assert seen.headers["content-type"] == "application/json"
    assert texts(world.model.requests[-1], "tool") == ["HTTP 200\n\nserved 11"]
    assert [entry["kind"] for entry in world.audit_entries()].count("credential") == 1


async def test_answers_are_masked_and_no_redirect_is_followed(world, site):
    credentials = {"tickets": site.credential(header="Authorization")}
    await world.start(
        credentials=credentials,
        guard=[allow("http_request")],
        web={"max_megabytes": 1, "search": "off"},
    )
    for path, expected in [
        ("echo", 'Bearer [secret]"Bearer [secret]"'),
        ("zipped", "<Bearer [secret]>"),
        ("missing", 'HTTP 404\n\n{"error": "no such ticket"}'),
        ("redirect?to=/api/next", "Location: /api/next\n[The redirect was not followed.]"),
        ("large?megabytes=2", "is over 1 MB"),
    ]:
        assert expected in (await request(world, f"{site.url}/api/{path}"))[1]
    assert len(site.seen) == 5 and TOKEN not in str(world.model.requests)


async def test_rules_match_the_method_the_address_and_the_credential(world, site):
    rules = [
        {"tool": "http_request", "match": {"url": f"{site.url}/api/admin*"}, "action": "deny"},
        allow("http_request", method="get", url=f"{site.url}/api/*"),
        {"tool": "*", "match": {"credentials": "tickets"}, "action": "ask", "approvers": ["web:x"]},
    ]
    await world.start(credentials={"tickets": site.credential()}, guard=rules)
    assert "served" in (await request(world, f"{site.url}/api/list"))[1]
    for path in ("admin", "x/../admin", "%61dmin", "/admin"):
        assert "forbids" in (await request(world, f"{site.url}/api/{path}"))[1]
    _, result = await request(world, f"{site.url}/api/list", method="DELETE")
    assert len(site.seen) == 1 and "served" not in result


@pytest.mark.parametrize(
    ("path", "arguments", "problem"),
    [
        ("/other", {}, "No credential of yours covers that address"),
        ("/api/..%2fother", {}, "No credential of yours covers that address"),
        ("/api/x", {"method": "PUT"}, "is only for GET"),
        ("/api/x", {"headers": {"X-HTTP-Method-Override": "PUT"}}, "cannot be set"),
        ("/api/x", {"headers": {"Host": "other"}}, "cannot be set"),
        ("/api/x", {"headers": {"A": "b\r\nC: d"}}, "unusual character"),
    ],
)
async def test_nobody_is_asked_about_a_call_that_cannot_work(world, site, path, arguments, problem):
    await world.start(credentials={"tickets": site.credential(methods="get")})
    run, result = await request(world, site.url + path, **arguments)
    assert run["status"] == "COMPLETED" and problem in result and site.seen == []


@pytest.mark.parametrize("limit", [None, {"agents": "ops"}, {"tenants": ["acme"]}])
async def test_it_is_offered_only_with_a_credential_for_this_agent(world, site, limit):
    credentials = {"tickets": site.credential(**limit)} if limit else {}
    api = await world.start(credentials=credentials, guard=[allow("*")])
    await request(world, f"{site.url}/api/x")
    assert not is_offered(world) and site.seen == []
    assert "tickets" not in str(world.model.requests)
    if limit == {"agents": "ops"}:
        agent = await api.data("POST", "/api/v1/agents", {"name": "Ops"})
        await request(world, f"{site.url}/api/x", agent["id"])
        assert is_offered(world) and len(site.seen) == 1


async def test_a_body_may_be_an_object_and_a_header_a_number(world, site):
    await world.start(credentials={"tickets": site.credential()}, guard=[allow("http_request")])
    given = {"body": {"a": [1, "é"]}, "headers": {"X-Page": 2}}
    await request(world, f"{site.url}/api/a%2Fb?q=x%26y", method="POST", **given)
    [seen] = site.seen
    assert (seen.path, seen.body.decode()) == ("/api/a%2Fb?q=x%26y", '{"a":[1,"é"]}')
    assert (seen.headers["content-type"], seen.headers["x-page"]) == ("application/json", "2")
