import pytest

from tests.support.cluster import Cluster


@pytest.fixture
def database_url(postgres):
    return postgres.database()


@pytest.fixture
async def cluster(world, redis):
    async with Cluster(world, redis) as cluster:
        yield cluster
    outputs = [log.read_text() for log in sorted(world.folder.glob("output-*.log"))]
    print(*outputs, sep="\n---\n")  # Shown if the test has failed.
    assert not any("Traceback" in output for output in outputs)
