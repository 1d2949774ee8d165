"""A clock that was a year ahead for a while stalls nothing, and deletes nothing."""

import time

import pytest

from sayso.runtime.admin import clock_jumps, retention
from sayso.runtime.audit import chain
from tests.support.api import eventually
from tests.support.stored import SCHEDULES, deliver, set_clock
from tests.support.world import mark

DAY = 86_400
YEAR = 365 * DAY

pytestmark = pytest.mark.both_databases


async def move_clock(world, monkeypatch, ahead):
    """Returns when the running gateway has noticed."""
    set_clock(monkeypatch, ahead)

    def noted():
        [[stored]] = world.rows("SELECT value FROM preferences WHERE name = 'clock'") or [["0"]]
        trusted, doubted = map(float, f"{stored} 0".split()[:2])
        return abs((doubted or trusted) - time.time() - ahead) < 60

    await eventually(noted)


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(clock_jumps, "CHECK_SECONDS", 0.01)


async def test_what_was_planned_or_stamped_meanwhile_comes_back(world, monkeypatch):
    api = await world.start(limits={"alert_runs_per_minute": 1})
    await api.data("POST", SCHEDULES, {"prompt": "tick", "cron": "0 * * * *"})
    hook = await api.data("POST", SCHEDULES, {"prompt": "hook", "webhook": True})
    await move_clock(world, monkeypatch, 0)
    await move_clock(world, monkeypatch, YEAR)
    await eventually(lambda: world.rows("SELECT 1 FROM runs WHERE answer LIKE '%tick'"))
    await api.data("POST", SCHEDULES, {"prompt": "remind", "inSeconds": 600})
    await deliver(api, hook, b"1")
    world.model.on("go", mark("m"), "done")
    waiting = await api.chat("go", await api.chat("first"))
    await move_clock(world, monkeypatch, 0)

    now = time.time()
    [[latest]] = world.rows("SELECT max(next_at) FROM schedules")
    [[once]] = world.rows("SELECT next_at FROM schedules WHERE prompt = 'remind'")
    [[remind_at, expires_at]] = world.rows("SELECT remind_at, expires_at FROM decisions")
    assert latest <= now + 3600 and once == pytest.approx(now + 600, abs=60)
    assert now < remind_at < expires_at <= now + DAY
    assert world.rows(f"SELECT 1 FROM sessions WHERE active_at > {now} OR created_at > {now}") == []
    assert (await deliver(api, hook, b"2"))["code"] == 200
    assert world.rows("SELECT role FROM deliveries WHERE body = '2'") == [("run",)]
    await api.chat("last", waiting)
    ordered = (
        f"SELECT content FROM runs WHERE session_id = '{waiting['sessionId']}' ORDER BY created_at"
    )
    assert world.rows(ordered) == [("first",), ("go",), ("last",)]


async def test_retention_believes_a_leap_only_after_a_day(world, monkeypatch):
    passes, remove = [], retention.CleanUp.remove_discarded

    async def counted(*arguments, **more):
        passes.append(await remove(*arguments, **more))

    monkeypatch.setattr(retention, "CLEAN_UP_SECONDS", 0.01)
    monkeypatch.setattr(retention.CleanUp, "remove_discarded", counted)
    await (await world.start(limits={"retention": "30d"})).chat("hi")
    await move_clock(world, monkeypatch, 0)
    await move_clock(world, monkeypatch, YEAR)
    passes.clear()
    await eventually(lambda: len(passes) > 1)
    assert world.rows("SELECT 1 FROM sessions")
    set_clock(monkeypatch, YEAR + DAY + 60)
    await eventually(lambda: not world.rows("SELECT 1 FROM sessions"))


def test_an_audit_entry_from_the_future_does_not_hold_up_retention(world, monkeypatch):
    with world.transaction(write=True) as tx:
        for ahead in (YEAR, -DAY, YEAR):
            set_clock(monkeypatch, ahead)
            chain.append(tx, "default", "vote", "web:ann", {}, "words")
        set_clock(monkeypatch, 0)
        chain.erase_old(tx, "default", time.time() - 60)
        assert tx.audit.pluck("text", kind="vote", order="seq") == [None, None, "words"]
