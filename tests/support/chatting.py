"""Talking to the bot in tests of group chats."""

from tests.fakes.model import texts


async def answer(im, user, text, until="", **where):
    """Say something, and return the text of the first answer that holds `until`."""
    said = await im.say(user, text, **where)
    return (await im.until(lambda: [p for p in im.answers(said) if until in p.text]))[0].text


async def conversation(im, user, group, text="hello"):
    """Start a shared conversation. Returns the arguments with which `say` writes in it."""
    said = await im.say(user, text, group=group, mention=True)
    await im.until(lambda: [post for post in im.answers(said) if "echo" in post.text])
    return {"group": group, "thread": said.id if im.opens_threads else None}


def system_of(world, said):
    return texts(world.model.about(said)[-1], "system")[0]


def tools_of(world, said):
    return {tool["function"]["name"]: tool for tool in world.model.about(said)[-1]["tools"]}


def is_card(post):
    return post.buttons[:2] == ["Approve", "Deny"]
