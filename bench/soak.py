"""Kill the gateway again and again under traffic on three platforms, and count the damage.

    .venv/bin/python -m bench.soak [--kills 200] [--messages 5000] [--seed 1]

One message in ten asks for a command, which an admin approves. After a crash the admin answers
"Did this run?" by looking at the file that the command appends to.
"""

import argparse
import asyncio
import itertools
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.fakes.model import Reply
from tests.support.api import eventually
from tests.support.world import PLATFORMS, World, mark

CARD = re.compile(r".* · `?[0-9a-f]{8}", re.DOTALL)  # A card has its id after the summary.
ANSWER = re.compile(r"done-m(\d+)$", re.MULTILINE)  # A notice of a possible repeat may follow.


async def talk(world, chance, plan, stop_at):
    """Spread the messages evenly over the kills, whether the gateway is up or not."""
    for number, (im, user, acts) in enumerate(plan):
        await eventually(lambda number=number: number < stop_at(), patience=300)
        name = f"m{number:05}"
        answer = Reply(
            f"Here is a reply of several words. done-{name}",
            pace=chance.choice([0] * 8 + [0.02, 0.1]),
        )
        world.model.on(name, *([mark(name, "; sleep 0.05")] if acts else []), answer)
        await im.say(user, name)
        await asyncio.sleep(chance.expovariate(25))


async def decide(world, im, choices):
    """The admin presses every open card's button, and again if it stays open."""
    pressed, presses = {}, set()
    while True:
        newest = {str(post.data): post for post in im.messages(im.admin) if post.data}
        for post in newest.values():
            is_open = post.buttons and not post.is_progress
            if is_open and im.online and time.monotonic() - pressed.get(post, 0) > 3:
                label = post.buttons[0]
                if label == "Run again" and world.marks(re.search(r"m\d{5}", post.text)[0]):
                    label = "It ran"
                choices[label] += post not in pressed
                pressed[post] = time.monotonic()
                presses.add(press := asyncio.create_task(im.click(im.admin, post, label)))
                press.add_done_callback(presses.discard)
        await asyncio.sleep(0.1)


def damage(world, own, answers, order):
    """In one chat. `own` says of each message's number whether it asks for a command."""
    effects = [world.marks(f"m{number:05}") for number, acts in own.items() if acts]
    return {
        "messages": len(own),
        "lost": len(own.keys() - set(answers)),
        "misordered": sum(b < a or b not in own for a, b in itertools.pairwise(order)),
        "side effects": len(effects),
        "side effects missing": effects.count(0),
        "side effects repeated": sum(times > 1 for times in effects),
        "replies repeated": len(answers) - len(set(answers)),
    }


def is_summary(post):
    """Whether a post is a progress message that has reached its final form."""
    return bool(re.match(r"[✅⏹⚠].* · .*call", post.text))


def count(world, plan):
    totals = {im.kind: Counter() for im in world.platforms}
    for im, user in dict.fromkeys((im, user) for im, user, _ in plan if im in world.platforms):
        own = {n: acts for n, (*where, acts) in enumerate(plan) if where == [im, user]}
        # A copy of a card that is delivered after it was settled never has buttons.
        texts = [post.text for post in im.messages(user) if not is_summary(post)]
        shown = [text for text in texts if not CARD.match(text)]
        answers = [int(n) for text in shown for n in ANSWER.findall(text)]
        # A turn that waits for a person lets later ones pass, so only the others have an order.
        cards = " ".join(filter(CARD.match, texts))
        plain = [number for number in dict.fromkeys(answers) if f"m{number:05}" not in cards]
        totals[im.kind].update(damage(world, own, answers, plain))
        totals[im.kind]["previews left over"] += len(shown) - len(answers)
    return totals


def show(totals):
    print(f"\n{'':24}" + "".join(f"{kind:>10}" for kind in totals))
    for row in totals["telegram"]:
        print(f"{row:24}" + "".join(f"{counts[row]:>10}" for counts in totals.values()))


async def soak(world, options):
    chance = random.Random(options.seed)
    ims = [await world.platform(kind) for kind in PLATFORMS]
    await world.spawn(limits={"max_queued_per_session": 1000})
    chats = [(im, user) for im in ims for user in im.members[:10]]
    for im, user in chats:  # Slack and Discord can only be read back in chats that we know.
        await im.say(user, "!whoami")
        greeting = await im.wait_for(lambda post: "You are" in post.text, user)
        greeting.deleted = True
    plan = [(*chance.choice(chats), chance.random() < 0.1) for _ in range(options.messages)]
    kills, choices = 0, Counter()
    talking = asyncio.create_task(
        talk(world, chance, plan, lambda: len(plan) * (kills + 1) / options.kills)
    )
    deciding = [asyncio.create_task(decide(world, im, choices)) for im in ims]
    while kills < options.kills:
        await asyncio.sleep(chance.uniform(0, 2.5))
        await world.process.kill()
        kills += 1
        if chance.random() < 0.3:
            for im in ims:
                im.expire()
        await world.spawn()
        print(f"\r{kills} kills", end="", file=sys.stderr)
    await talking
    deadline = time.monotonic() + 120
    while any(row["lost"] for row in count(world, plan).values()) and time.monotonic() < deadline:
        await asyncio.sleep(2)
    for task in deciding:
        task.cancel()
    await world.process.terminate()
    return count(world, plan), choices


async def main(options):
    with tempfile.TemporaryDirectory() as folder:
        async with World(Path(folder)) as world:
            totals, choices = await soak(world, options)
    show(totals)
    print(f"{options.kills} kills. Buttons pressed: {dict(choices)}.")
    print(f"Requests that a real service would have refused: {world.violations[:5] or 'none'}.")
    faults = ("lost", "misordered", "side effects missing", "side effects repeated")
    return any(counts[fault] for counts in totals.values() for fault in faults)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--messages", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=1)
    sys.exit(asyncio.run(main(parser.parse_args())))
