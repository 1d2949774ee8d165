import pytest

from sayso.adapters.tools.sandbox.loopback import Loopback
from sayso.wiring import shell
from tests.fakes.inference import FakeInference
from tests.support.coding import ALLOW_START, Coder, NoWalls, OwnLoopback, small


@pytest.fixture
async def inference():
    async with FakeInference() as fake:
        yield fake
    assert fake.other_paths == []


@pytest.fixture
def no_walls(monkeypatch):
    monkeypatch.setattr(shell, "working_back_end", lambda: NoWalls)
    monkeypatch.setattr(Loopback, "create", OwnLoopback)


@pytest.fixture
def start(world, inference, no_walls):
    """Starts the small agent on the real folder, which needs neither git nor bubblewrap."""

    async def start(*rules, table=(), **more):
        settings = small(inference, world, **dict(table))
        coder = Coder(world, repository=False)
        return await coder.start(settings, "shared", guard=[*rules, ALLOW_START], **more)

    return start
