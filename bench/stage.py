"""A Telegram and a model that cost little themselves, and a gateway started between them."""

import asyncio
import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.fakes.model import FakeModel, Reply
from tests.fakes.telegram import FakeTelegram


class Telegram(FakeTelegram):
    """Takes what the others send too, and wakes only the chat that got its answer."""

    def __init__(self):
        super().__init__()
        self.awaited = {}
        self.turns = itertools.count()

    def _more_methods(self):
        others = "deleteWebhook deleteMyCommands sendMessageDraft setMessageReaction".split()
        return dict.fromkeys(others, lambda *_: True)

    def _content(self, form):
        if (mark := re.search(r"end\d+x", form["text"])) and mark[0] in self.awaited:
            self.awaited.pop(mark[0]).set_result(time.monotonic())
        return form["text"], [], {}

    async def turn(self, person, text="hi"):
        """Seconds until the whole answer shows."""
        number = next(self.turns)
        answered = self.awaited[f"end{number}x"] = asyncio.get_running_loop().create_future()
        began = time.monotonic()
        await self.say(self.user(person), f"{text} no{number}x")
        return await asyncio.wait_for(answered, 300) - began


class Model(FakeModel):
    """Answers at once, in 50 chunks, of which the last names the turn."""

    answer = "word " * 49

    async def _answer(self, http):
        self.latest = await http.read()
        number = re.findall(rb"no(\d+)x", self.latest)[-1].decode()
        return await self._respond(http, Reply(f"{self.answer}end{number}x"))


def family(pid):
    children = [c for t in Path(f"/proc/{pid}/task").iterdir() for c in _children(t)]
    return [pid, *(member for child in children for member in family(child))]


def _children(thread):
    with contextlib.suppress(OSError):
        return (thread / "children").read_text().split()
    return []


@contextlib.asynccontextmanager
async def started(contender):
    with tempfile.TemporaryDirectory() as name, (Path(name) / "log").open("w+") as log:
        async with Telegram() as telegram, Model() as model:
            process = subprocess.Popen(
                contender(Path(name), telegram, model),
                cwd=name,
                env={"HOME": name, "PATH": os.environ["PATH"], "PYTHONPATH": str(Path.cwd())},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                yield process.pid, telegram, model
            except TimeoutError:
                sys.exit(f"{contender.__name__} did not answer:\n{Path(log.name).read_text()}")
            finally:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
