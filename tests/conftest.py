import signal

import pytest

from sayso.adapters.store.postgres import database
from tests.support import servers
from tests.support.world import PLATFORMS, World


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_is_heard():
    """A shell's background job ignores it, and so would every process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    """Some SDKs would send even loopback requests through a proxy."""
    for scheme in ("http", "https", "all"):
        monkeypatch.delenv(f"{scheme}_proxy", raising=False)
        monkeypatch.delenv(f"{scheme.upper()}_PROXY", raising=False)


def serving(server):
    try:
        with server:
            yield server
    except servers.Missing as missing:
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def postgres():
    yield from serving(servers.Postgres())


@pytest.fixture(scope="session")
def template(postgres):
    """The name of a database that has its tables. To copy it is quicker than to make them."""
    database.prepare(url := postgres.database())
    return url.rpartition("/")[2]


@pytest.fixture
def redis():
    yield from serving(servers.Redis())


@pytest.fixture
def database_url(request):
    """None for SQLite. `--database` chooses, unless the test has a mark that does."""
    kind = request.config.getoption("--database")
    if mark := request.node.get_closest_marker("database"):
        [kind] = mark.args
    if getattr(request, "param", kind) == "sqlite":
        yield None
        return
    postgres = request.getfixturevalue("postgres")
    yield (url := postgres.database(request.getfixturevalue("template")))
    servers.query(postgres.url(), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


def pytest_generate_tests(metafunc):
    marked = metafunc.definition.get_closest_marker("both_databases")
    if marked and "database_url" in metafunc.fixturenames:
        metafunc.parametrize("database_url", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
async def world(tmp_path, monkeypatch, database_url):
    monkeypatch.chdir(tmp_path)  # Away from a developer's own `.env`.
    async with World(tmp_path, database_url) as world:
        yield world
    assert world.violations == []


@pytest.fixture(params=PLATFORMS)
async def im(request, world):
    """Each chat platform in turn."""
    return await world.platform(request.param)


def pytest_addoption(parser):
    parser.addoption("--database", choices=["sqlite", "postgres"], default="sqlite")
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
