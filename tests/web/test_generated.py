"""Schemathesis sends requests made from `/openapi.json`, both fitting and not.

`EXAMPLES=300 SEED=7 pytest tests/web/test_generated.py --timeout=0` looks much harder.
"""

import asyncio
import os
import socket

import hypothesis
import pytest
import requests
import schemathesis
from hypothesis import strategies
from schemathesis.specs.openapi import checks

from tests.support.api import ADMIN_TOKEN
from tests.web.test_access import Things

EXAMPLES, SEED = int(os.environ.get("EXAMPLES", 3)), int(os.environ.get("SEED", 1))
CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
# A made-up id seldom gets past a 404, so most requests are given real ones.
REAL = {
    "agentId": "{spare}",
    "sessionId": "{session}",
    "runId": "{run}",
    "approvalId": "{approval}",
    "scheduleId": "{schedule}",
    "personId": "{person}",
    "tokenId": "{token}",
    "grantId": "{grant}",
    "postId": "{post}",
    "model": "assistant",
}
ENDLESS = ("/sse/connect", "/trace")


@pytest.fixture
def loopback_only(monkeypatch):
    """The gateway runs in this process, so it can neither look up nor reach another host."""
    elsewhere = []

    def guarded(real, host_of):
        def call(*arguments, **options):
            if (host := host_of(arguments)) != "127.0.0.1":
                elsewhere.append(host)
                raise OSError(f"{host} is not loopback")
            return real(*arguments, **options)

        return call

    monkeypatch.setattr(socket, "getaddrinfo", guarded(socket.getaddrinfo, lambda a: a[0]))
    monkeypatch.setattr(socket.socket, "connect", guarded(socket.socket.connect, lambda a: a[1][0]))
    yield
    assert elsewhere == []


def exercise(operation, real, url, succeeded):
    modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

    @hypothesis.seed(SEED)
    @hypothesis.settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.one_of(modes), strategies.integers(0, 4))
    def send(case, chance):
        if chance < 4:
            case.headers.pop("X-Tenant", None)
            for given in (case.path_parameters, case.body):
                if isinstance(given, dict):
                    given.update({name: real[name] for name in real if name in given})
            if "sessionId" in case.path_parameters:
                case.path_parameters["agentId"] = 1
        request = case.as_transport_kwargs(url, {"Authorization": f"Bearer {ADMIN_TOKEN}"})
        with requests.request(**request, stream=True, allow_redirects=False, timeout=30) as answer:
            if answer.ok:
                succeeded.add(operation.label)
            if not (answer.ok and operation.path.endswith(ENDLESS)):
                case.validate_response(answer, checks=CHECKS)

    send()


async def test_a_wrong_method_and_an_endless_pattern_are_refused(world):
    api = await world.start()
    async with api.request("PUT", "/healthz") as response:
        assert (response.status, response.headers["Allow"]) == (405, "GET, HEAD, OPTIONS")
    agent = {"name": "a", "outputSchema": {"pattern": "a{99999999999999999999}"}}
    assert await api.code("POST", "/api/v1/agents", agent) == 400


async def test_no_request_fails_and_every_answer_fits(world, loopback_only):
    (world.folder / "site").mkdir()
    api = await world.start(workspaces={"site": {"path": "site"}})
    async with api.request("GET", "/openapi.json") as response:
        schema = schemathesis.openapi.from_dict(await response.json())
    schema.validate()
    real = await Things(world, api).fill(REAL)
    operations = [found.ok() for found in schema.get_all_operations()]
    succeeded, failures = set(), []
    for operation in sorted(operations, key=lambda operation: operation.method == "delete"):
        try:
            await asyncio.to_thread(exercise, operation, real, api.url, succeeded)
        except BaseExceptionGroup as group:
            failures.append(f"{operation.label}: {group}")
    assert not failures, "\n".join(failures)
    # Hypothesis also draws on constants of the modules that earlier tests loaded, so this varies.
    assert len(succeeded) > len(operations) / 2, "Most requests were refused before their handler."
