"""End-to-end encryption, which nio does. This module decides when keys are stored and shared.

No request leaves before the keys that it depends on are stored. Otherwise a crash could publish a
key whose secret half is lost, or use a session's key a second time.
"""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import nio

from sayso.channels.matrix.client import Client, path
from sayso.channels.matrix.key_store import KeyStore
from sayso.channels.matrix.rooms import Room
from sayso.channels.matrix.state import State
from sayso.channels.port import ChannelError, Misconfigured, Unreachable
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.values import Json, new_id

log = logging.getLogger(__name__)

ENCRYPTED = "m.room.encrypted"
FALLBACK = "device/fallback"  # The name in the state of the time when that key was published.
# A fallback key that has been used is replaced after this long. The one before it stays valid.
FALLBACK_SECONDS = 7 * 86_400
FOREIGN_KEYS = (
    "the device of `token` has encryption keys that this database does not hold, as another client "
    "has used it or its keys were lost: log the bot in again for a new token"
)


class Encryption:
    def __init__(self, client: Client, state: State, keys: KeyStore) -> None:
        self._client, self._state, self._keys = client, state, keys
        # How often each user's devices have changed, and that count when they were last fetched.
        self._changes = Counter[str]()
        self._fetched: dict[str, int] = {}
        self._recipients: dict[str, set[tuple[str, str]]] = {}  # Who has each room's present key.
        self._is_uploading = False

    @classmethod
    async def start(cls, client: Client, state: State) -> Self:
        """Load the keys of the token's device, or make and publish them if it is a new device."""
        user, device = await client.identify()
        is_same_device = state.get("login") == [user, device]
        own = KeyStore(state).account.identity_keys["ed25519"] if is_same_device else None
        published = await client.published_keys(user, device)
        if published and published["keys"].get(f"ed25519:{device}") != own:
            raise Misconfigured(FOREIGN_KEYS)
        if not is_same_device:
            # A new device of the same account goes on from where the old one stopped.
            state.clear("device/" if (state.get("login") or [""])[0] == user else "")
            state.put("login", [user, device])
        keys = KeyStore(state)
        client.config = replace(client.config, store=lambda *_: keys)
        client.restore_login(user, device, client.access_token)
        encryption = cls(client, state, keys)
        client.before_request = encryption._save
        if not state.get(FALLBACK):
            await encryption._upload_fallback_key()
        await encryption._upload_keys()
        return encryption

    async def _save(self) -> None:
        if self._is_uploading:  # nio saves new keys only after the upload.
            self._keys.save_account(self._keys.account)
        try:
            await self._state.save()
        except StoreUnavailable as error:
            raise Unreachable(f"the encryption keys could not be stored: {error}") from None

    async def _upload_keys(self) -> None:
        if self._client.should_upload_keys:
            self._is_uploading = True
            try:
                await self._client.keys_upload()
            finally:
                self._is_uploading = False

    async def _upload_fallback_key(self) -> None:
        """Publish the key that devices use once the 50 one-time keys have all been taken.

        Without it, nothing that they write can be read, as after downtime or in a large room.
        """
        client, (key_id, key) = self._client, self._keys.new_fallback_key()
        signed: Json = {"key": key, "fallback": True}
        signature = self._keys.account.sign(nio.Api.to_canonical_json(signed))
        signed["signatures"] = {client.user_id: {f"ed25519:{client.device_id}": signature}}
        keys = {"fallback_keys": {f"signed_curve25519:{key_id}": signed}}
        await client.call("POST", path("v3/keys/upload"), keys)
        self._state.put(FALLBACK, time.time())

    # Receiving

    async def take(self, sync: Json) -> None:
        """Take the room keys and the changes of devices from a sync, and publish new keys."""
        for raw in sync.get("to_device", {}).get("events", ()):
            if raw.get("type") != ENCRYPTED:
                continue
            try:
                await self._tell_nio(events=[nio.ToDeviceEvent.parse_event(raw)])
            except Exception as error:  # nio raises several types, and the event would come again.
                log.warning("A key from %s is unreadable: %r", raw.get("sender"), type(error))
        lists = sync.get("device_lists", {})
        self.devices_changed([*lists.get("changed", ()), *lists.get("left", ())])
        is_used = sync.get("device_unused_fallback_key_types") == []
        if is_used and time.time() - self._state.get(FALLBACK) > FALLBACK_SECONDS:
            await self._upload_fallback_key()
        if (counts := sync.get("device_one_time_keys_count")) is not None:
            # nio takes a count of 0 for no news, and would then never publish a key again.
            await self._tell_nio(unused_keys=counts.get("signed_curve25519") or 1)
            await self._upload_keys()

    def devices_changed(self, users: Iterable[str]) -> None:
        self._changes.update(user for user in users if user in self._changes)

    async def _tell_nio(
        self, events: Sequence[Any] = (), changed: Sequence[str] = (), unused_keys: int = 0
    ) -> None:
        counts = nio.DeviceOneTimeKeyCount(None, unused_keys)
        devices = nio.DeviceList(list(changed), [])
        news = nio.SyncResponse(new_id(), nio.Rooms({}, {}, {}), counts, devices, list(events), [])
        await self._client.receive_response(news)

    def decrypt(self, room_id: str, event: Json) -> Json | None:
        """Return an event in its readable form, or None if it is encrypted and cannot be read."""
        content = event.get("content")
        if event["type"] != ENCRYPTED or not content:  # A deleted event has no content.
            return event
        if not (device := self._keys.device_of(room_id, str(content.get("session_id")))):
            return None
        # nio requires two fields that clients no longer have to send.
        content = {"device_id": ""} | content | {"sender_key": device}
        try:
            parsed = nio.MegolmEvent.from_dict(event | {"content": content, "room_id": room_id})
            clear = self._client.decrypt_event(parsed).source
            return event | {"type": clear["type"], "content": dict(clear["content"])}
        except Exception:  # nio raises several types for a damaged event.
            return None

    async def repair(self, room: Room, event: Json) -> None:
        """Start a new session with the device whose key did not come, as the old may be broken.

        The device learns of it with the bot's next message, and sends its later keys through it.
        """
        user, device = event["sender"], event["content"].get("device_id")
        with suppress(ChannelError):
            async with room.encrypting:
                await self._fetch_devices(room)
                if device in self._client.room_devices(room.id).get(user, ()):
                    await self._client.keys_claim({user: [str(device)]})
                    self._recipients.pop(room.id, None)

    # Sending

    async def encrypt(self, room: Room, kind: str, content: Json) -> Json:
        """Encrypt an event for the devices that the room's members have now."""
        client = self._client
        async with room.encrypting:
            while True:
                await self._fetch_devices(room)
                devices = client.room_devices(room.id)
                recipients = {(user, device) for user in devices for device in devices[user]}
                if recipients == self._recipients.get(room.id):
                    with suppress(nio.GroupEncryptionError):  # The room's key is due to change.
                        return dict(client.encrypt(room.id, kind, content)[1])
                await self._share_new_key(room)
                self._recipients[room.id] = recipients

    async def _fetch_devices(self, room: Room) -> None:
        """Give nio the room's members, and fetch the devices of those that have changed."""
        known = self._client.rooms.get(room.id)
        if known is None or known.users.keys() != room.members.keys():
            known = nio.MatrixRoom(room.id, self._client.user_id, encrypted=True)
            known.members_synced = True
            for user in room.members:
                known.add_member(user, None, None)
            self._client.rooms[room.id] = known
        counts = {user: self._changes.setdefault(user, 0) for user in room.members}
        if stale := {user: n for user, n in counts.items() if self._fetched.get(user) != n}:
            await self._tell_nio(changed=list(stale))
            _check(await self._client.keys_query())
            self._fetched |= stale

    async def _share_new_key(self, room: Room) -> None:
        client, failures = self._client, self._client.undelivered_keys
        self._recipients.pop(room.id, None)
        try:
            await client.share_group_session(room.id)
        finally:
            client.sharing_session.pop(room.id, None)  # nio leaves this behind after an error.
        if client.undelivered_keys != failures:
            raise Unreachable("the room's key could not be sent to its members")


def _check(response: object) -> None:
    if isinstance(response, nio.ErrorResponse):
        raise ChannelError("the homeserver's list of devices could not be read")
