"""A query parameter is either used or refused."""

from tests.support.api import at


async def test_an_unknown_or_repeated_parameter_is_refused_before_anything_happens(world):
    api = await world.start()
    refusal = await api.ask("GET", "/api/v1/approvals?state=pending")
    assert (refusal["code"], refusal["data"]) == (400, {"field": "state"})
    assert "'state'" in refusal["msg"] and "status, before, limit" in refusal["msg"]
    assert "takes: none" in (await api.ask("GET", "/api/v1/models?limit=1"))["msg"]
    assert "only once" in (await api.ask("GET", "/api/v1/approvals?limit=1&limit=2"))["msg"]
    for query in ("Stream=true", "Last-Event-ID=1", "agentId=2"):
        assert await api.code("POST", at("new", f"chat?{query}"), {"content": "hi"}) == 400
    assert world.rows("SELECT id FROM runs") == []
    assert await api.code("GET", "/api/v1/models?x=1", token=None) == 401


async def test_callers_that_add_parameters_of_their_own_are_still_served(world):
    api = await world.start()
    for path in ("/healthz?t=1", "/v1/models?api-version=1", "/console/runs?utm_source=chat"):
        async with api.request("GET", path) as response:
            assert response.status == 200, path
