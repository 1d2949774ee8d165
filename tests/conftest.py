import functools
import gc
import re
import signal

import pytest

from sayso.adapters.store.postgres import database
from tests.support import servers, shared_setup
from tests.support.synapse import Synapse
from tests.support.world import PLATFORMS, World

QUICK = "not extended"  # The marker expression of `make test`.
SERVER_FIXTURES = {"postgres", "redis", "rocketmq", "synapse"}
# `make test` does not install these packages, so it cannot import a file that needs one.
HEAVY_IMPORT = re.compile(r"^(from|import) (playwright|gguf|sayso\.adapters\.rocketmq)\b", re.M)


@pytest.fixture(autouse=True, scope="session")
def set_up_is_shared():
    with pytest.MonkeyPatch.context() as patch:
        shared_setup.install(patch)
        yield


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


@pytest.fixture(scope="session")
def synapse():
    yield from serving(Synapse())


@pytest.fixture
def rocketmq():
    """A simulated proxy of RocketMQ."""
    from tests.fakes.rocketmq import FakeRocketMq

    with FakeRocketMq() as broker:
        yield broker
    assert broker.violations == []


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


def pytest_configure():
    # The SDKs make a million lasting objects, which each full collection would walk again.
    gc.set_threshold(50_000, 10, 100)


def pytest_collection_finish():
    gc.freeze()


@functools.cache
def imports_a_heavy_package(path):
    return path.match("test_*.py") and bool(HEAVY_IMPORT.search(path.read_text("utf-8")))


def needs_a_server(test):
    chosen = test.get_closest_marker("database")
    parameters = test.callspec.params if hasattr(test, "callspec") else {}
    database = parameters.get("database_url", chosen and chosen.args[0])
    return database == "postgres" or not SERVER_FIXTURES.isdisjoint(test.fixturenames)


def pytest_ignore_collect(collection_path, config):
    if config.getoption("markexpr") == QUICK and imports_a_heavy_package(collection_path):
        return True
    return None


def pytest_itemcollected(item):
    if needs_a_server(item) or imports_a_heavy_package(item.path):
        item.add_marker("extended")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
