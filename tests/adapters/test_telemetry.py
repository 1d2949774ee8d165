"""Metrics, traces and JSON logs, through a running gateway."""

import asyncio
import json
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sayso import config
from sayso.datadir import CannotStart
from tests.fakes import mcp
from tests.fakes.collector import FakeCollector
from tests.fakes.model import API_KEY, Reply, call
from tests.support.api import eventually
from tests.support.world import mark


@pytest.fixture
async def collector():
    async with FakeCollector() as collector:
        yield collector


async def scrape(api, **options):
    """Each sample's value, by its name and then its labels' values in the order of their names."""
    async with api.request("GET", "/metrics", **options) as response:
        families = text_string_to_metric_families(await response.text())
    return {
        " ".join([s.name.removeprefix("sayso_"), *map(s.labels.get, sorted(s.labels))]): s.value
        for family in families
        for s in family.samples
    }


async def test_metrics_follow_a_run_through_its_approval(world):
    priced = world.model.settings | {"price": {"input": 1000, "output": 2000}}
    api = await world.start(models={"default": priced})
    world.model.on("go", call("made_up"), mark("m"), "done")
    run = await api.chat("go")
    resting = {"approvals_pending": 1, "runs_unfinished paused": 1, "runs_total web completed": 0}
    assert resting.items() <= (await scrape(api)).items()
    await api.decide(run)
    usage = (await api.reaches(run, "COMPLETED"))["usage"]
    found = await scrape(api)
    assert {
        "approvals_pending": 0,
        "approvals_total approved call": 1,
        "runs_total web completed": 1,
        "run_duration_seconds_count completed true": 1,
        "run_queue_seconds_count": 1,
        "model_calls_total default ok": 3,
        "model_first_token_seconds_count default": 1,
        "model_tokens_total default input": usage["promptTokens"],
        "model_tokens_total default output": usage["completionTokens"],
        "tool_calls_total ok shell": 1,
        "tool_calls_total error unknown": 1,
        "store_up": 1,
    }.items() <= found.items()
    assert found["model_cost_total default"] == pytest.approx(usage["cost"]) != 0
    assert not any("made_up" in name for name in found)


async def test_metrics_show_what_is_wrong(world):
    await world.platform("telegram")
    await world.platform("discord", token="not-the-right-token")
    servers = {
        "desk": {"command": sys.executable, "args": ["-IS", mcp.__file__], "tenants": ["acme"]},
        "gone": {"command": "false"},
    }
    api = await world.start(ready=False, mcp=servers, limits={"max_concurrent_runs": 1})
    world.model.on("bad", Reply("no", status=400))
    world.model.on("slow", Reply("late", before=(go := asyncio.Event())))
    await api.chat("bad")
    await api.submit("slow")
    await world.model.asked("slow")
    await api.submit("next")
    expected = {
        "runs_total web failed": 1,
        "model_calls_total default error": 1,
        "runs_unfinished queued": 1,
        "sessions_waiting": 1,
        "channel_up telegram": 1,
        "channel_up discord": 0,
        "mcp_up desk": 1,
        "mcp_up gone": 0,
    }

    async def shown():
        return expected.items() <= (await scrape(api)).items()

    await eventually(shown)
    go.set()

    del world.channels["discord"], servers["gone"]
    world.configure(mcp=servers)
    await api.data("POST", "/api/v1/settings/reload")
    assert not (await scrape(api)).keys() & {"channel_up discord", "mcp_up gone"}


async def test_the_metrics_token_opens_nothing_else(world):
    api = await world.start(telemetry={"metrics_token": "for-the-scraper"})
    assert (await scrape(api, token="for-the-scraper"))["store_up"] == 1
    assert await api.code("GET", "/api/v1/agents", token="for-the-scraper") == 401
    assert await api.code("GET", "/metrics", token="for-another") == 401


async def test_a_run_that_rests_across_a_restart_is_one_trace_without_content(world, collector):
    (world.folder / ".env").write_text(
        f"OTEL_EXPORTER_OTLP_ENDPOINT={collector.base}\n"
        "OTEL_EXPORTER_OTLP_HEADERS=Authorization=Bearer%20collector-key\n"
    )
    api = await world.start()
    world.model.on("private words", mark("private-file"), "private answer")
    run = await api.chat("private words")
    await world.start()
    await api.decide(run)
    await api.reaches(run, "COMPLETED")
    await world.stop()
    root, *children = sorted(collector.spans, key=lambda span: span.start)
    assert (root.name, root.parent) == ("invoke_agent assistant", "")
    names = ["chat fake", "approval", "execute_tool shell", "chat fake"]
    assert [span.name for span in children] == names
    assert {span.trace for span in collector.spans} == {run["traceId"]}
    assert all(span.parent == root.id and span.start < span.end <= root.end for span in children)
    assert children[0].facts["gen_ai.provider.name"] == "openai"
    assert children[0].facts["gen_ai.usage.output_tokens"] == run["usage"]["completionTokens"]
    assert collector.headers["Authorization"] == "Bearer collector-key"
    assert collector.resource["service.name"] == "sayso"
    assert b"private" not in collector.raw


async def test_a_sub_agent_is_inside_its_parent_and_content_is_masked(world, collector):
    api = await world.start(telemetry={"traces_url": collector.url, "content": True})
    world.model.on("go [secret]", call("delegate", agent="assistant", task="task"), "done")
    world.model.on("task", mark("m"), Reply("overloaded", status=400))
    run = await api.chat(f"go {API_KEY}")
    await api.decide(run, "deny")
    await api.reaches(run, "COMPLETED")
    await world.stop()
    child, parent = collector.named("invoke_agent assistant")
    assert child.parent == parent.id and child.failed and not parent.failed
    assert len(collector.named("approval")) == 1
    [asked] = json.loads(parent.facts["gen_ai.input.messages"])
    assert asked == {"role": "user", "parts": [{"type": "text", "content": "go [secret]"}]}
    assert API_KEY.encode() not in collector.raw


async def test_sampling_keeps_or_drops_whole_traces(world, collector, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    api = await world.start(telemetry={"traces_url": collector.url})
    await asyncio.gather(*(api.chat("hi") for _ in range(25)))
    await world.stop()
    roots = {span.id for span in collector.named("invoke_agent assistant")}
    assert roots == {span.parent for span in collector.named("chat fake")} and 0 < len(roots) < 25


async def test_spans_that_the_collector_refuses_are_counted(world, collector, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    collector.status = 401
    api = await world.start(telemetry={"traces_url": collector.url})
    assert (await api.chat("hi"))["status"] == "COMPLETED"

    async def both_lost():
        return (await scrape(api))["spans_lost_total"] == 2

    await eventually(both_lost)


async def test_traces_without_the_extra_give_the_command(world, collector, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http", None)
    with pytest.raises(CannotStart, match=r"install .*'sayso\[otel\]'"):
        await world.start(telemetry={"traces_url": collector.url})


def test_the_standard_variables(world):
    def url(**variables):
        return config.load(
            None, {f"OTEL_{k}": v for k, v in variables.items()}
        ).telemetry.traces_url

    there = {"EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1/otlp"}
    assert url(**there) == "http://127.0.0.1:1/otlp/v1/traces"
    assert (
        url(**there, EXPORTER_OTLP_TRACES_ENDPOINT="http://127.0.0.1:2/t") == "http://127.0.0.1:2/t"
    )
    assert (
        url() is url(**there, SDK_DISABLED="TRUE") is url(**there, TRACES_EXPORTER="none") is None
    )
    with pytest.raises(config.SettingsError, match="http/protobuf"):
        url(**there, EXPORTER_OTLP_PROTOCOL="grpc")
    with pytest.raises(config.SettingsError, match="not an address"):
        url(EXPORTER_OTLP_ENDPOINT="collector:4318")


async def test_json_logs_carry_the_ids_and_no_secret(world):
    api = await world.spawn(log_format="json", log_level="debug")
    world.model.on("go", Reply(f'a "bad"\nkey: {API_KEY}', status=400))
    run = await api.chat("go")
    output = world.process.output
    lines = [json.loads(line) for line in output.splitlines()]
    [warning] = [line for line in lines if "failed" in line["message"]]
    assert warning["level"] == "warning" and "[secret]" in warning["message"]
    [start] = [line for line in lines if "QUEUED -> RUNNING" in line["message"]]
    for id_ in ("runId", "messageId", "traceId", "sessionId"):
        assert warning[id_] == start[id_] == run[id_]
    assert API_KEY not in output and any("Model: fake" in line["message"] for line in lines)
