"""A store for nio's encryption keys, which keeps them in the channel's state and not in a file."""

import time
from datetime import datetime
from typing import Any

import vodozemac
from nio import crypto
from nio.store import MatrixStore

from sayso.channels.matrix.state import State

ACCOUNT, OLM, MEGOLM = "device/account", "device/olm/", "megolm/"
ROOM_KEY_SECONDS = 90 * 86_400  # Older messages can no longer be quoted.
_PICKLE_KEY = bytes(32)  # This protects nothing. The state is encrypted with the gateway's key.


class KeyStore(MatrixStore):
    """Stores the device's own keys, its sessions with other devices, and the keys of rooms.

    Other people's devices are not stored, but asked for again after each start. Every device of a
    room's members gets the room's keys, so no device is verified or blocked.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        # The account is made here and handed to nio, which has no way to give it a fallback key.
        self._keys: Any  # vodozemac's stubs leave out the methods for that key.
        if stored := state.get(ACCOUNT):
            self._keys = vodozemac.Account.from_pickle(stored["pickle"], _PICKLE_KEY)
        else:
            self._keys = vodozemac.Account()
        self.account = crypto.OlmAccount(self._keys)
        self.account.shared = bool(stored and stored["shared"])

    def load_account(self) -> crypto.OlmAccount:
        return self.account

    def save_account(self, account: crypto.OlmAccount) -> None:
        stored = {"pickle": self._keys.pickle(_PICKLE_KEY), "shared": account.shared}
        self._state.put(ACCOUNT, stored)

    def new_fallback_key(self) -> tuple[str, str]:
        """Return the id and the public half of a fallback key that is still to be published."""
        if not self._keys.fallback_key:
            self._keys.generate_fallback_key()
        self.save_account(self.account)
        [(key_id, key)] = self._keys.fallback_key.items()
        return key_id, key.to_base64()

    def load_sessions(self) -> crypto.SessionStore:
        sessions = crypto.SessionStore()
        for stored in self._state.under(OLM).values():
            created, used = map(datetime.fromisoformat, stored["times"])
            session = crypto.Session.from_pickle(stored["pickle"].encode(), created, use_time=used)
            sessions.add(stored["device"], session)
        return sessions

    def save_session(self, curve_key: str, session: crypto.Session) -> None:
        times = [session.creation_time.isoformat(), session.use_time.isoformat()]
        stored = {"pickle": session.pickle().decode(), "device": curve_key, "times": times}
        self._state.put(OLM + session.id, stored)

    def load_inbound_group_sessions(self) -> crypto.GroupSessionStore:
        sessions = crypto.GroupSessionStore()
        for name, stored in self._state.under(MEGOLM).items():
            if time.time() - stored["at"] > ROOM_KEY_SECONDS:
                self._state.delete(MEGOLM + name)
                continue
            owner = stored["signer"], stored["device"], stored["room"]
            sessions.add(crypto.InboundGroupSession.from_pickle(stored["pickle"].encode(), *owner))
        return sessions

    def save_inbound_group_session(self, session: crypto.InboundGroupSession) -> None:
        name = f"{MEGOLM}{session.room_id}/{session.id}"
        earlier = self._state.get(name)
        # A key that is sent again may start later, and must not replace one that reads more.
        if earlier and earlier["first"] <= session.first_known_index:
            return
        stored = {
            "pickle": session.pickle().decode(),
            "signer": session.ed25519,
            "device": session.sender_key,
            "room": session.room_id,
            "first": session.first_known_index,
            "at": time.time(),
        }
        self._state.put(name, stored)

    def device_of(self, room_id: str, session_id: str) -> str | None:
        """Return the key of the device that sent a room key, or None if that key has not come."""
        stored = self._state.get(f"{MEGOLM}{room_id}/{session_id}")
        return stored["device"] if stored else None

    def load_device_keys(self) -> crypto.DeviceStore:
        return crypto.DeviceStore()

    def load_encrypted_rooms(self) -> set[str]:
        return set()

    def load_outgoing_key_requests(self) -> dict[str, crypto.OutgoingKeyRequest]:
        return {}

    def is_device_ignored(self, device: crypto.OlmDevice) -> bool:
        return True  # This is nio's word for a device that gets keys without being verified.

    def is_device_verified(self, device: crypto.OlmDevice) -> bool:
        return False

    def is_device_blacklisted(self, device: crypto.OlmDevice) -> bool:
        return False

    def save_device_keys(self, device_keys: Any) -> None:
        pass

    def save_encrypted_rooms(self, rooms: Any) -> None:
        pass

    def add_outgoing_key_request(self, key_request: crypto.OutgoingKeyRequest) -> None:
        pass

    def remove_outgoing_key_request(self, key_request: crypto.OutgoingKeyRequest) -> None:
        pass
