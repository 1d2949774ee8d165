"""An SDK that renames an undocumented attribute causes an error, not a wrong route.

`test_proxies.py` and the tests of each platform show that the installed versions still work.
"""

import pytest
from discord.gateway import DiscordWebSocket
from discord.http import Route

from sayso import Misconfigured
from sayso.channels.discord import internals
from sayso.channels.slack.api import Api
from sayso.channels.slack.socket_client import SocketClient

NOWHERE = "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("owner", "name", "set_address"),
    [
        (Route, "BASE", internals.set_api_base),
        (DiscordWebSocket, "DEFAULT_GATEWAY", internals.set_gateway_url),
    ],
)
def test_a_renamed_address_in_discord_py_is_an_error(monkeypatch, owner, name, set_address):
    monkeypatch.delattr(owner, name)
    with pytest.raises(Misconfigured, match=f"has no {owner.__name__}.{name}"):
        set_address(NOWHERE)


async def test_a_renamed_proxy_in_slack_sdk_is_an_error():
    api = Api("xoxb-1", "xapp-1", NOWHERE, "off")
    socket = SocketClient(api, NOWHERE)
    del socket.proxy
    try:
        with pytest.raises(Misconfigured, match=r"has no SocketClient\.proxy"):
            await socket.use_proxy("off")
    finally:
        await socket.close()
        await api.close()
