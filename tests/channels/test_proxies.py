"""Outgoing proxies, for channels and for models."""

import pytest

from sayso import config
from sayso.adapters.models.openai.model import OpenAIModel
from tests.fakes.anthropic import FakeAnthropic
from tests.fakes.model import FakeModel, call
from tests.fakes.platform import Upload
from tests.fakes.proxy import PASSWORD, FakeProxy
from tests.support.api import eventually
from tests.support.asking import HI, Asker, askers
from tests.support.world import allow, mark

# Of the providers' SDKs, when a proxy has a password.
pytestmark = pytest.mark.filterwarnings("ignore:BasicAuth is dep", "ignore:The 'proxy_auth' param")


@pytest.fixture
async def proxy(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    async with FakeProxy() as proxy:
        yield proxy


async def echo(im, text):
    await im.say(im.admin, text)
    return await im.wait_for(lambda post: post.text.startswith(f"echo: {text[:5]}"))


@pytest.mark.parametrize("way", ["setting", "ALL_PROXY"])
async def test_calls_sockets_and_files_all_go_through_it(proxy, world, im, monkeypatch, way):
    if way == "setting":
        world.channels[im.kind]["proxy"] = proxy.url()
    else:
        monkeypatch.setenv(way, proxy.url("socks5"))
    world.model.on("back", mark("out.txt"), call("send_file", path="out.txt"), f"It is {PASSWORD}.")
    await world.start(guard=[{"tool": "shell", "action": "ask"}, allow("send_file")])

    await im.say(im.admin, "read", files=[upload := Upload("in.txt")])
    await im.say(im.admin, "back")
    card = await im.wait_for(lambda post: post.buttons)
    assert await im.click(im.admin, card, "Approve") is not None
    await im.wait_for(lambda post: post.files)
    await im.wait_for(lambda post: post.text.replace("\\", "") == "It is [secret].")

    assert upload.downloads == 1
    assert im.peers and im.peers <= proxy.ports


async def test_no_proxy_and_off_go_round_it(proxy, world, im, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", proxy.url())  # Not for these plain addresses in any case.
    monkeypatch.setenv("HTTP_PROXY", proxy.url())
    monkeypatch.setenv("NO_PROXY", "example.com, 127.0.0.1")
    await world.start()
    await echo(im, "first")
    assert not proxy.ports

    monkeypatch.delenv("NO_PROXY")
    world.channels[im.kind]["proxy"] = "off"
    await world.start()
    im.peers.clear()
    await echo(im, "second")

    assert proxy.ports and not proxy.ports & im.peers  # Only the model took it.


async def test_a_failing_proxy_is_named_without_its_password(proxy, world, im, caplog):
    async def named():
        health = (await world.api.ask("GET", "/readyz"))["msg"]
        return f"through the proxy {proxy.address}" in health and health

    world.channels[im.kind]["proxy"] = proxy.url(password="a-wrong-password")
    await world.start(ready=False)
    assert "407" in (health := await eventually(named))
    assert "a-wrong-password" not in health + caplog.text

    world.channels[im.kind]["proxy"] = proxy.url()
    await world.start()
    await proxy.stop_working()
    await eventually(named)
    proxy.working = True
    await eventually(world.api.is_ready)
    await echo(im, "again")


async def test_a_proxy_that_refuses_only_slacks_socket_is_named(proxy, world, monkeypatch):
    monkeypatch.setattr("sayso.channels.slack.connection.CONNECT_SECONDS", 0.3)
    slack = await world.platform("slack", proxy=proxy.url())
    slack.url = slack.url.replace("127.0.0.1", "localhost")  # For its socket; the proxy refuses it.
    await world.start(ready=False)

    told = f"localhost could not be reached through the proxy {proxy.address}"
    await eventually(lambda: told in world.gateway.channels[0].problem)


@pytest.mark.parametrize("kind", [FakeModel, FakeAnthropic])
@pytest.mark.parametrize(("variable", "scheme"), [("HTTP_PROXY", "http"), ("ALL_PROXY", "socks5")])
async def test_models_honour_the_variables(proxy, monkeypatch, kind, variable, scheme):
    monkeypatch.setenv(variable, proxy.url(scheme))
    async with kind() as server, askers(server) as make:
        assert (await (await make())(HI)).content in ("echo: hi", "fine")

    assert proxy.ports


async def test_the_embedded_models_client_takes_no_proxy(proxy, world, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", proxy.url())
    settings = {key: world.model.settings[key] for key in ("base_url", "api_key")}
    model = OpenAIModel("local", **settings, context_tokens=4096, direct=True)

    answer = await Asker(model)(HI)
    await model.close()

    assert (answer.content, proxy.ports) == ("echo: hi", set())


@pytest.mark.parametrize("address", ["proxy:3128", "ftp://proxy", "http://u:hun/ter2@proxy", 5])
async def test_an_unusable_address_is_refused_and_not_shown(world, address):
    world.configure(channels={"telegram": {"token": "t", "proxy": address}})

    with pytest.raises(config.SettingsError, match=r"channels\.telegram\.proxy") as refused:
        config.load(world.config, {})

    assert "ter2" not in str(refused.value)
