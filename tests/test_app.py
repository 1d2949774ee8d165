"""What a start loads."""

import asyncio
import sys

import pytest

from tests.support.api import eventually

# `sayso serve`, which on a line of input says which of the heavy packages it has loaded.
SERVE = """
import sys, threading
from sayso.cli import main

def tell():
    for _ in sys.stdin:
        heavy = "aiogram alembic anthropic discord mcp nio openai psycopg quart slack_sdk uvicorn"
        print("loaded:", *(name for name in heavy.split() if name in sys.modules), flush=True)

threading.Thread(target=tell, daemon=True).start()
main()
"""


@pytest.mark.database("sqlite")
async def test_only_what_is_used_is_loaded_and_the_web_stack_at_its_first_request(world):
    im = await world.platform("telegram")
    world.configure()
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", SERVE, "serve", env={"HOME": str(world.folder)}, **pipes
    )

    async def loaded():
        process.stdin.write(b"\n")
        await process.stdout.readuntil(b"loaded:")
        return set((await process.stdout.readline()).decode().split())

    try:
        await process.stdout.readuntil(b"Sayso is ready")
        await im.say(im.admin, "hi")
        await im.wait_for(lambda post: post.text == "echo: hi")
        assert await loaded() == {"aiogram", "openai"}
        await eventually(world.api.is_ready)
        assert await loaded() == {"aiogram", "openai", "quart", "uvicorn"}
    finally:
        process.kill()
        await process.wait()
