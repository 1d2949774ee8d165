"""The [rocketmq] table, and a gateway without the client. None of this needs the extra."""

import subprocess
import sys

import pytest

from sayso.config import SettingsError, changes, load
from sayso.datadir import CannotStart


@pytest.fixture
def read(tmp_path):
    def read(table):
        (path := tmp_path / "sayso.toml").write_text(f"rocketmq = {{{table}}}")
        return load(path, {"OPENAI_API_KEY": "sk-unused"})

    return read


@pytest.mark.parametrize(
    "given", ['"127.0.0.1:8081; 127.0.0.2:8081;"', '["127.0.0.1:8081", " 127.0.0.2:8081"]']
)
def test_endpoints_are_a_list_or_text_with_semicolons(read, given):
    assert read(f"endpoints = {given}").rocketmq.endpoints == ["127.0.0.1:8081", "127.0.0.2:8081"]


@pytest.mark.parametrize(
    ("table", "told"),
    [
        ('topic = "work"', "rocketmq.endpoints: it is missing"),
        ('endpoints = "mq"', 'and its port, like "mq:8081"'),
        ('endpoints = ";"', 'and its port, like "mq:8081"'),
        ('endpoints = "mq:99999"', 'and its port, like "mq:8081"'),
        ('endpoints = "[::1]:8081"', "host name or IPv4 address"),
        ('endpoints = "https://mq:8081"', "For TLS, set tls = true"),
        ('endpoints = "a:8081;b:8081"', "one host name, or several IPv4 addresses"),
        ('endpoints = "mq:8081", topic = "a.b"', "rocketmq.topic: RocketMQ allows"),
        ('endpoints = "mq:8081", access_key = "me"', "give both access_key and secret_key"),
    ],
)
def test_a_mistake_is_named(read, table, told):
    with pytest.raises(SettingsError) as raised:
        read(table)
    assert told in str(raised.value)


def test_a_change_waits_for_a_restart(read):
    running, wanted = read('endpoints = "a:8081"'), read('endpoints = "b:8081"')
    assert changes.reloadable_part(running, wanted).rocketmq == running.rocketmq


async def test_without_the_extra_the_start_gives_the_command(world, monkeypatch):
    monkeypatch.setitem(sys.modules, "rocketmq", None)
    with pytest.raises(CannotStart, match=r"\[rocketmq\] needs .*'sayso\[rocketmq\]'"):
        await world.start(rocketmq={"endpoints": "127.0.0.1:8081"})


def test_without_the_table_the_client_is_not_imported():
    code = "import sys, sayso.app, sayso.cli.setup.checks; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"rocketmq", "grpc", "sayso.adapters.rocketmq"} & set(done.stdout.split())
