"""How long Slack waits for its acknowledgements while many chats write at once.

.venv/bin/python -m bench.slack [CHATS] [TURNS] [RIVALS]

Slack gives an event three seconds, and then sends it again. Each chat sends its next message as
soon as the last one is answered. To make the machine busy, the gateway shares one core with RIVALS
processes that never rest. $SAYSO_BIN names another build to measure.
"""

import asyncio
import contextlib
import itertools
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from bench.scale import cpu_seconds
from bench.stage import Model
from tests.fakes.model import API_KEY
from tests.fakes.slack import APP_TOKEN, BOT_TOKEN, FakeSlack

DEADLINE = 3


class Slack(FakeSlack):
    """Times each acknowledgement, and wakes only the chat that got its answer."""

    def __init__(self):
        super().__init__()
        self.awaited, self.sent_at, self.delays = {}, {}, []
        self.turns = itertools.count()

    async def _deliver(self, frame):
        self.sent_at[frame["envelope_id"]] = time.monotonic()
        await super()._deliver(frame)

    def _acknowledged(self, key):
        if key in self.sent_at:
            self.delays.append(time.monotonic() - self.sent_at.pop(key))
        super()._acknowledged(key)

    def _content(self, fields):
        text, buttons = super()._content(fields)
        if (mark := re.search(r"end\d+x", text)) and mark[0] in self.awaited:
            self.awaited.pop(mark[0]).set_result(None)
        return text, buttons

    async def chat(self, person, turns):
        for number in itertools.islice(self.turns, turns):
            answered = self.awaited[f"end{number}x"] = asyncio.get_running_loop().create_future()
            await self.say(self.user(person), f"hi no{number}x")
            await asyncio.wait_for(answered, 300)


class PacedModel(Model):
    """Writes each answer over half a second, as a real model keeps many streams open at once."""

    async def _respond(self, http, reply):
        return await super()._respond(http, replace(reply, pace=0.01))


def settings(slack, model):
    return f"""
        server.port = 0
        models.default = {{ name = "fake", base_url = "{model.url}", api_key = "{API_KEY}" }}
        [channels.slack]
        bot_token = "{BOT_TOKEN}"
        app_token = "{APP_TOKEN}"
        api_base = "{slack.url}/api/"
        allow = ["*"]
        """


@contextlib.contextmanager
def process(*command, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as started:
        try:
            os.sched_setaffinity(started.pid, {max(os.sched_getaffinity(0))})
            yield started.pid
        finally:
            started.kill()


async def measure(slack, pid, chats, turns):
    slack.delays.clear()
    began, cpu = time.monotonic(), cpu_seconds(pid)
    await asyncio.gather(*(slack.chat(1 + person, turns) for person in range(chats)))
    seconds, spent = time.monotonic() - began, cpu_seconds(pid) - cpu
    await slack.until(lambda: not slack.unacknowledged, 300)
    delays = slack.delays
    print(
        f"{chats:,} chats, {turns} turns each: {seconds:.1f} s, "
        f"{spent * 1000 / (chats * turns):.1f} ms of CPU a turn. "
        f"{sum(delay > DEADLINE for delay in delays):,} of {len(delays):,} acknowledgements "
        f"were late; median {statistics.median(delays):.2f} s, longest {max(delays):.2f} s"
    )


async def main(chats=1000, turns=3, rivals=5):
    command = os.environ.get("SAYSO_BIN") or Path(sys.executable).with_name("sayso")
    with tempfile.TemporaryDirectory() as folder:
        async with Slack() as slack, PacedModel() as model:
            Path(folder, "sayso.toml").write_text(settings(slack, model))
            surroundings = {"HOME": folder, "PATH": os.environ["PATH"]}
            with contextlib.ExitStack() as stack:
                pid = stack.enter_context(process(command, "serve", cwd=folder, env=surroundings))
                await slack.connected()
                await slack.chat(0, 1)
                for _ in range(rivals):
                    stack.enter_context(process(sys.executable, "-c", "while True: pass"))
                await measure(slack, pid, chats, turns)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(main(*map(int, sys.argv[1:])))
