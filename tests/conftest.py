import pytest

from tests.support.world import PLATFORMS, World


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    """Some SDKs would send even loopback requests through a proxy."""
    for scheme in ("http", "https", "all"):
        monkeypatch.delenv(f"{scheme}_proxy", raising=False)
        monkeypatch.delenv(f"{scheme.upper()}_PROXY", raising=False)


@pytest.fixture
async def world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Away from a developer's own `.env`.
    async with World(tmp_path) as world:
        yield world
    assert world.violations == []


@pytest.fixture(params=PLATFORMS)
async def im(request, world):
    """Each chat platform in turn."""
    return await world.platform(request.param)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
