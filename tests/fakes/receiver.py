"""A real adapter, joined to a fake platform and to a receiver that records what it passes on."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sayso.testing.recorder import Recorder
from tests.fakes.platform import Platform


@asynccontextmanager
async def recording(platform: Platform, **changes: object) -> AsyncIterator[Recorder]:
    """An adapter for the platform, named `test` and not yet listening."""
    async with Recorder(platform, platform.channel("test", **changes)) as recorder:
        yield recorder
    assert platform.violations == []
