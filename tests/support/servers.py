"""A PostgreSQL, a PgBouncer, a Redis and an OpenID provider of our own, on loopback."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import redis

NODE_MODULES = Path(__file__).parents[2] / ".tools/node/node_modules"


class Missing(Exception):
    """The server's program is not installed."""


def program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), reverse=True)
    if not (
        found := shutil.which(name)
        or shutil.which(name, path="/usr/sbin")
        or next(iter(debian), None)
    ):
        raise Missing(f"{name} is not installed")
    return found


class Server:
    """It can be stopped, and started again on the same port."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sayso-")))
            # Bound and never listening, this keeps the port from others while the server is down.
            holder = stack.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            self.port, self._process = holder.getsockname()[1], None
            self._options = {"cwd": self.folder, "stdout": subprocess.DEVNULL}
            self._set_up()
            stack.callback(self.stop)
            self.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self):
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(self._command(), stderr=log, **self._options)
        deadline = time.monotonic() + 60
        while not self._answers():
            running = self._process.poll() is None and time.monotonic() < deadline
            assert running, (self.folder / "log").read_text()
            time.sleep(0.02)

    def stop(self):
        """As a crash would."""
        if self._process:
            self._process.send_signal(self.abrupt)
            self._process.wait()

    @property
    def pid(self):
        return self._process.pid

    def _set_up(self):
        pass

    def _answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _as_ordinary_user(self):
        """For a server that refuses to run as root."""
        if os.getuid() == 0:
            user = pwd.getpwnam("nobody")
            os.chown(self.folder, user.pw_uid, user.pw_gid)
            self._options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


class Postgres(Server):
    abrupt = signal.SIGQUIT

    def __init__(self, *settings):
        """Each setting is `name=value`. Without any, it does not wait for the disk."""
        self._settings = settings or ("fsync=off",)
        self._numbers = itertools.count(1)

    def url(self, name="postgres"):
        return f"postgresql://sayso@127.0.0.1:{self.port}/{name}"

    def database(self, template="template1"):
        """The URL of a new one."""
        name = f"test{next(self._numbers)}"
        query(self.url(), f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.url(name)

    def _set_up(self):
        self._options["env"] = {"PATH": os.environ["PATH"], "LC_ALL": "C"}
        self._as_ordinary_user()
        flags = ["--username=sayso", "--auth=trust", "--encoding=UTF8", "--no-sync"]
        subprocess.run([program("initdb"), *flags, "data"], check=True, **self._options)

    def _command(self):
        own = ["listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories="]
        return [program("postgres"), "-D", "data", *(f"--{s}" for s in (*own, *self._settings))]

    def _answers(self):
        with contextlib.suppress(psycopg.OperationalError):
            return query(self.url(), "SELECT 1")


class PgBouncer(Server):
    """In transaction mode, with few server connections, which it hands out in turn."""

    abrupt = signal.SIGKILL

    def __init__(self, postgres):
        self._postgres = postgres

    def url(self, direct):
        return direct.replace(f":{self._postgres.port}/", f":{self.port}/")

    def _set_up(self):
        self._as_ordinary_user()
        (self.folder / "pool.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._postgres.port} user=sayso\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 4\n"
            "server_round_robin = 1\n"
        )

    def _command(self):
        return [program("pgbouncer"), "pool.ini"]


class Redis(Server):
    abrupt = signal.SIGKILL

    def __init__(self, *settings, sentinel=False):
        """Each setting is a line of its file, where `{port}` stands for its port."""
        self._settings, self._flags = settings, ["--sentinel"] * sentinel

    def url(self, number=0):
        return f"redis://127.0.0.1:{self.port}/{number}"

    def wipe(self):
        self.command("FLUSHALL")

    def command(self, *words):
        with redis.Redis.from_url(self.url()) as client:
            return client.execute_command(*words)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def _set_up(self):
        lines = "\n".join(["bind 127.0.0.1", "port {port}", "logfile log", *self._settings])
        (self.folder / "redis.conf").write_text(lines.format(port=self.port))

    def _command(self):
        return [program("redis-server"), "redis.conf", *(self._flags or ["--save", ""])]


def query(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


def empty(url):
    query(url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")


class OpenIdProvider(Server):
    abrupt = signal.SIGKILL

    def __init__(self, redirect_uri):
        self._redirect_uri = redirect_uri

    def _command(self):
        if not (module := NODE_MODULES / "oidc-provider/lib/index.js").exists():
            raise Missing("oidc-provider is not installed. `make node-packages` needs npm")
        script = Path(__file__).with_name("openid_provider.mjs")
        return [program("node"), script, module, str(self.port), self._redirect_uri]
