"""What the tests of teams share."""

import json

from tests.support.api import Api


def card(post):
    return post.buttons[:2] == ["Approve", "Deny"]


def says(text):
    return lambda post: text in post.text


def ask(**policy):
    return {"tool": "shell", "action": "ask"} | policy


async def answer(im, user, text):
    """Say something in private, and wait for the bot's next message there."""
    said = await im.say(user, text)
    return (await im.until(lambda: im.answers(said)))[0].text


async def client(world, user, role="member", tenant="default"):
    """The API as someone with a token of their own."""
    made = await world.api.data(
        "POST", "/api/v1/tokens", {"user": user, "role": role, "tenant": tenant}
    )
    api = Api(world.api.http, world.api.url, made["token"])
    api.token_id = made["id"]
    return api


def audited(world, kind):
    """The actor and the facts of each such entry."""
    found = (entry for entry in world.audit_entries() if entry["kind"] == kind)
    return [(entry["actor"], json.loads(entry["facts"])) for entry in found]
