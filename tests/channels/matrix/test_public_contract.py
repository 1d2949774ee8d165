"""The public contract on real Synapse, in encrypted rooms."""

import pytest

from sayso.testing import ChannelContract, FileContract, GroupContract, RestartContract
from sayso.testing.recorder import Recorder
from tests.support.matrix import Matrix


@pytest.fixture
async def platform(synapse):
    async with Matrix(synapse) as matrix:
        yield matrix
    assert (matrix.violations, matrix.undecrypted) == ([], set())


class TestMatrix(ChannelContract, FileContract, RestartContract):
    pass


class TestMatrixGroups(GroupContract):
    @pytest.fixture
    async def bot(self, platform):
        async with Recorder(platform, platform.channel("test")) as recorder:
            await recorder.start()
            await platform.joined(platform.group())
            yield recorder
