"""A channel for Pigeon, a made-up chat server with direct messages only. tests/ simulates one."""

from collections.abc import Sequence
from typing import Any

import aiohttp
from pydantic import SecretStr

import sayso

LIMIT = 2000  # Characters in a message.


class PigeonChannel(sayso.Channel):
    class Options(sayso.ChannelOptions):
        url: str
        token: SecretStr

    abilities = sayso.Abilities(
        typing_seconds=5,
        preview_seconds=1,
        group_preview_seconds=1,
        courtesies_per_minute=60,
        upload_bytes=0,
    )

    def __init__(self, name: str, options: Options) -> None:
        self.name = name
        self._http = aiohttp.ClientSession(
            options.url,
            headers={"Authorization": f"Bearer {options.token.get_secret_value()}"},
            timeout=aiohttp.ClientTimeout(total=40),
        )

    async def listen(self, receiver: sayso.Receiver) -> None:
        await self._call("GET", "/me")
        receiver.connected()
        while True:
            if not (event := await self._call("GET", "/event")):  # The oldest, or none after 30 s.
                continue
            user, name, notice = event["user"], event["name"], None
            if "button" in event:
                notice = await receiver.click(sayso.Click(user, name, event["button"]))
            else:
                address = sayso.Address(self.name, user, private=True)
                await receiver.message(
                    sayso.Incoming(
                        event["id"], address, user, name, event["text"], event["at"], addressed=True
                    )
                )
            await self._call("DELETE", "/event", notice=notice)  # It is stored, so acknowledge it.

    def render(self, markdown: str) -> list[sayso.Part]:
        text = markdown.strip()
        return [sayso.Part(text[start : start + LIMIT]) for start in range(0, len(text), LIMIT)]

    async def send(
        self,
        address: sayso.Address,
        part: sayso.Part,
        buttons: Sequence[sayso.Button],
        *,
        key: str,
        doubtful: bool,
    ) -> str:
        sent = await self._call("POST", "/posts", to=address.chat, **_content(part, buttons))
        return str(sent["id"])

    async def edit(
        self,
        address: sayso.Address,
        message_id: str,
        part: sayso.Part,
        buttons: Sequence[sayso.Button],
    ) -> None:
        await self._call("PUT", f"/posts/{message_id}", **_content(part, buttons))

    async def delete(self, address: sayso.Address, message_id: str) -> None:
        await self._call("DELETE", f"/posts/{message_id}")

    async def close(self) -> None:
        await self._http.close()

    async def _call(self, method: str, path: str, **fields: Any) -> Any:
        try:
            async with self._http.request(method, path, json=fields or None) as response:
                match response.status:
                    case 200:
                        return await response.json()
                    case 401:
                        raise sayso.Misconfigured("Pigeon refused the `token`")
                    case 403:
                        raise sayso.Undeliverable("this person takes no messages from the bot")
                    case 404:
                        raise sayso.MessageGone("Pigeon no longer has the message")
                raise sayso.ChannelError(f"Pigeon failed with status {response.status}")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise sayso.ChannelError(f"Pigeon could not be reached: {error}") from None


def _content(part: sayso.Part, buttons: Sequence[sayso.Button]) -> dict[str, Any]:
    return {"text": part.plain, "buttons": {button.label: button.data for button in buttons}}
