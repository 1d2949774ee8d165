"""A real Synapse on loopback that contacts nothing. `make synapse` installs it."""

import hashlib
import hmac
import json
import signal
import subprocess
import urllib.request
from pathlib import Path

from tests.support.servers import Missing, Server

PYTHON = Path(__file__).parents[2] / ".tools/synapse/bin/python"
NAME, SECRET = "sayso.test", "registration-secret"
_FAST = {"per_second": 10_000, "burst_count": 10_000}


class Synapse(Server):
    abrupt = signal.SIGKILL

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def call(self, method, path, body=None, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=60) as response:
            return json.load(response)

    def register(self, name, display_name, *, admin=False):
        """Returns the `user_id`, `device_id` and `access_token` of a new account."""
        nonce = self.call("GET", "/_synapse/admin/v1/register")["nonce"]
        signed = "\0".join((nonce, name, "password", "admin" if admin else "notadmin"))
        mac = hmac.new(SECRET.encode(), signed.encode(), hashlib.sha1).hexdigest()
        account = {"username": name, "displayname": display_name, "password": "password"}
        request = account | {"nonce": nonce, "admin": admin, "mac": mac}
        return self.call("POST", "/_synapse/admin/v1/register", request)

    def log_in(self, user):
        """Returns the same for a new device of an account."""
        identifier = {"type": "m.id.user", "user": user}
        request = {"type": "m.login.password", "identifier": identifier, "password": "password"}
        return self.call("POST", "/_matrix/client/v3/login", request)

    def limit_rate(self, user, per_second, burst):
        token = self.register(f"admin-{user[1:].partition(':')[0]}", "", admin=True)["access_token"]
        limit = {"messages_per_second": per_second, "burst_count": burst}
        self.call("POST", f"/_synapse/admin/v1/users/{user}/override_ratelimit", limit, token)

    def holds(self, text):
        """Whether this text is anywhere in the server's database or among its uploads."""
        files = [*self.folder.glob("synapse.db*"), *self.folder.glob("media/**/*")]
        return any(text.encode() in file.read_bytes() for file in files if file.is_file())

    def _set_up(self):
        if not PYTHON.exists():
            raise Missing("Synapse is not installed. Run `make synapse`")
        listener = {"port": self.port, "bind_addresses": ["127.0.0.1"], "type": "http"}
        settings = {
            "server_name": NAME,
            "listeners": [listener | {"resources": [{"names": ["client"], "compress": False}]}],
            "database": {"name": "sqlite3", "args": {"database": "synapse.db"}},
            "media_store_path": "media",
            "signing_key_path": "signing.key",
            "log_config": "log.json",
            "macaroon_secret_key": "macaroon-secret",
            "registration_shared_secret": SECRET,
            "bcrypt_rounds": 4,
            "max_upload_size": "1M",
            "presence": {"enabled": False},
            # These keep it from contacting anything.
            "report_stats": False,
            "federation_domain_whitelist": [],
            "trusted_key_servers": [],
            "url_preview_enabled": False,
            "push": {"enabled": False},
            "rc_login": dict.fromkeys(("address", "account", "failed_attempts"), _FAST),
            "rc_joins": dict.fromkeys(("local", "remote"), _FAST),
            "rc_invites": dict.fromkeys(("per_room", "per_user", "per_issuer"), _FAST),
        }
        limits = ("rc_message", "rc_registration", "rc_joins_per_room", "rc_room_creation")
        settings |= dict.fromkeys((*limits, "rc_media_create", "rc_key_requests"), _FAST)
        (self.folder / "synapse.yaml").write_text(json.dumps(settings))
        handlers = {"stderr": {"class": "logging.StreamHandler"}}
        logs = {
            "version": 1,
            "handlers": handlers,
            "root": {"level": "ERROR", "handlers": ["stderr"]},
        }
        (self.folder / "log.json").write_text(json.dumps(logs))
        generate = [PYTHON.with_name("generate_signing_key"), "-o", "signing.key"]
        subprocess.run(generate, check=True, **self._options)

    def _command(self):
        return [PYTHON, "-m", "synapse.app.homeserver", "-c", "synapse.yaml"]
