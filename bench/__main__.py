"""Sayso beside a relay that stores nothing, and beside AstrBot if $ASTRBOT names its command.

.venv/bin/python -m bench [ROUNDS]

Linux only. It moves into a network that has only loopback, so that no contender can call home.
"""

import asyncio
import contextlib
import itertools
import os
import re
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from bench import contenders
from bench.scale import cpu_seconds, resident_mib
from tests.fakes.model import FakeModel, Reply
from tests.fakes.telegram import FakeTelegram

CHATS, TURNS, SINGLE_TURNS = 100, 5, 30
ANSWER = "word " * 49
ISOLATED = """unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' -"""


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

    async def _answer(self, http):
        self.latest = await http.read()
        number = re.findall(rb"no(\d+)x", self.latest)[-1].decode()
        return await self._respond(http, Reply(f"{ANSWER}end{number}x"))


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


async def measure(contender):
    async with started(contender) as (pid, telegram, model):
        found = {"Start to first reply, s": await telegram.turn(1)}
        found['Request for "hi", bytes'] = len(model.latest)
        await asyncio.sleep(3)
        found["Idle memory, MiB"] = sum(map(resident_mib, family(pid)))
        alone = [await telegram.turn(1) for _ in range(SINGLE_TURNS)]
        found["One chat, median reply, ms"] = statistics.median(alone) * 1000

        async def chat(person):
            for _ in range(TURNS):
                await telegram.turn(person)

        began, cpu = time.monotonic(), sum(map(cpu_seconds, family(pid)))
        await asyncio.gather(*(chat(100 + number) for number in range(CHATS)))
        found[f"{CHATS} chats, turns a second"] = CHATS * TURNS / (time.monotonic() - began)
        spent = sum(map(cpu_seconds, family(pid))) - cpu
        return found | {"CPU a turn, ms": spent * 1000 / (CHATS * TURNS)}


def cell(values, yardstick):
    """The median, and the spread of the ratios to the relay in the same round."""
    middle = statistics.median(values)
    shown = f"{middle:,.0f}" if middle >= 100 else f"{middle:.1f}"
    if values is yardstick:
        return shown
    ratios = sorted(value / base for value, base in zip(values, yardstick, strict=True))
    return f"{shown}: {statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})"


async def main(rounds):
    table = defaultdict(lambda: defaultdict(list))
    for _, contender in itertools.product(range(rounds), contenders.installed()):
        found = await measure(contender)
        print(contender.__name__, *(f"{v:.1f}" for v in found.values()), file=sys.stderr)
        for figure, value in found.items():
            table[figure][contender.__name__].append(value)
    print("", *(c.__name__ for c in contenders.installed()), sep=" | ")
    for figure, row in table.items():
        print(figure, *(cell(values, row["relay"]) for values in row.values()), sep=" | ")


if __name__ == "__main__":
    if "BENCH_ISOLATED" not in os.environ:
        os.environ["BENCH_ISOLATED"] = "1"
        os.execvp("unshare", [*shlex.split(ISOLATED), sys.executable, "-m", "bench", *sys.argv[1:]])
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 5))
