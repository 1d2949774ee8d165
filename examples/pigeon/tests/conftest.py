"""A simulated Pigeon server, with the people's side that `sayso.testing.Platform` asks for."""

import asyncio
import itertools
import time
from dataclasses import dataclass, field

import pytest
from aiohttp import test_utils, web
from sayso_pigeon import LIMIT, PigeonChannel

TOKEN = "pigeon-test-secret"


@dataclass
class Post:
    id: str
    chat: str
    text: str
    buttons: dict = field(default_factory=dict)


class Pigeon:
    def __init__(self):
        self.settings = {"token": TOKEN}
        self.changed = asyncio.Condition()
        self._ids = map(str, itertools.count(1))
        self._events, self._posts, self._people, self._down = [], {}, set(), False

    def channel(self, name):
        return PigeonChannel(name, PigeonChannel.Options(**self.settings))

    def user(self, number):
        self._people.add(str(number))
        return str(number)

    async def say(self, user, text, *, redeliver=False):
        post = Post(next(self._ids), user, text)
        for _ in range(1 + redeliver):
            await self._push(user, id=post.id, text=text, at=time.time())
        return post

    async def click(self, user, post, label):
        event = await self._push(user, button=post.buttons[label])
        return await self.until(lambda: event.get("notice"))

    def messages(self):
        return list(self._posts.values())

    def block(self, user):
        self._people.remove(user)

    async def hang_up(self):
        async with self.changed:
            self._down = True
            self.changed.notify_all()

    async def until(self, condition):
        async with asyncio.timeout(30), self.changed:
            return await self.changed.wait_for(condition)

    async def _push(self, user, **fields):
        async with self.changed:
            self._events.append(event := {"user": user, "name": f"User {user}", **fields})
            self.changed.notify_all()
        return event

    async def handle(self, request):
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            raise web.HTTPUnauthorized
        fields = await request.json() if request.can_read_body else {}
        assert len(fields.get("text", "")) <= LIMIT
        if (request.method, request.path) == ("GET", "/event"):
            await self.until(lambda: self._events or self._down)
        async with self.changed:
            self.changed.notify_all()
            return web.json_response(self._answer(request.method, request.path, fields))

    def _answer(self, method, path, fields):
        match method, path.split("/")[1:]:
            case "GET", ["me"]:
                self._down = False
            case "GET", ["event"]:
                if self._down:
                    raise web.HTTPServiceUnavailable
                return self._events[0]
            case "DELETE", ["event"]:
                self._events.pop(0).update(fields)
            case "POST", ["posts"]:
                if fields["to"] not in self._people:
                    raise web.HTTPForbidden
                post = Post(next(self._ids), fields["to"], fields["text"], fields["buttons"])
                self._posts[post.id] = post
                return {"id": post.id}
            case "PUT", ["posts", post] if post in self._posts:
                vars(self._posts[post]).update(fields)
            case "DELETE", ["posts", post] if post in self._posts:
                del self._posts[post]
            case _:
                raise web.HTTPNotFound
        return {}


@pytest.fixture
async def platform():
    pigeon = Pigeon()
    async with test_utils.RawTestServer(pigeon.handle) as server:
        pigeon.settings["url"] = str(server.make_url("/"))
        yield pigeon
