import asyncio

import psycopg
import pytest

from sayso.runtime.engine import Engine
from sayso.runtime.people.identity import Roster
from tests.support import servers
from tests.support.races import CHAT_ADMIN, CHAT_MEMBER, Races


@pytest.fixture
def database_url(postgres, template):
    yield (url := postgres.database(template))
    servers.query(postgres.url(), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture
async def races(world, monkeypatch):
    """To remember "Tea." takes one approval, and to remember "Two." takes two."""

    async def no_standing_work(engine):
        await asyncio.Future()

    monkeypatch.setattr(Engine, "run", no_standing_work)
    ask = {"tool": "remember", "action": "ask"}
    two = {"match": {"fact": "Two*"}, "approvers": ["web:ann", "web:bob", "web:cat"], "quorum": 2}
    connecting = psycopg.AsyncConnection.connect(world.database_url, autocommit=True)
    async with await connecting as watcher:
        races = Races(world, monkeypatch, watcher)
        await races.start(guard=[ask | two, ask | {"match": {"fact": "Tea*"}}])
        roster = Roster(frozenset({CHAT_ADMIN.user}), frozenset({CHAT_MEMBER.user}), (1, 2))
        races.config.people.rosters = {"chat": roster, "unclaimed": Roster()}
        yield races
