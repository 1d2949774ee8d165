"""The messages that tell the operator how to sign in, and how to become a channel's admin.

The sign-in link and the claim codes each make their holder an admin. They are printed only where a
person is watching, because a service's output is kept in logs that others can read.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import TextIO

from sayso.channels.runner import ChannelRunner
from sayso.config import Settings
from sayso.runtime.admin import tokens
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.values import OPERATOR
from sayso.runtime.engine import Engine
from sayso.web.listener import sign_in_link
from sayso.wiring.live import LiveSettings

Say = Callable[[str], None]


def is_watched(output: TextIO | None) -> bool:
    """Whether the output goes to a person. `make run` sets the variable, as it may be piped."""
    return os.environ.get("SAYSO_PRINT_LOGIN") == "1" or bool(output and output.isatty())


async def greet(
    engine: Engine, live: LiveSettings, url: str | None, say: Say, *, watched: bool
) -> None:
    settings = live.current
    live.channels.on_start(partial(_show_claim_code, settings=settings, say=say, watched=watched))
    if not url:
        return
    url = settings.server.public_url or url
    if not watched:
        say(f"Sayso is ready at {url}. `sayso login` prints a link that signs you in.")
        return
    try:
        token = await engine.write(lambda work: tokens.issue(work.tx, OPERATOR, "link"))
    except StoreUnavailable as error:
        say(f"{error} Once it can, `sayso login` prints a link to the chat page.")
        return
    say("Sayso is ready. Open this to chat (it works once; `sayso login` makes another):")
    say(f"  {sign_in_link(url, token)}")


def _show_claim_code(runner: ChannelRunner, settings: Settings, say: Say, watched: bool) -> None:
    name, code = runner.channel.name, runner.inbound.access_gate.claim_code
    file = settings.data_dir / f"claim_code.{name}"
    if code and watched:
        say(f"{name} has no admin yet. Send the bot this code in a direct message: {code}")
    elif code:
        try:
            file.touch(mode=0o600)
            file.write_text(f"{code}\n")
        except OSError as error:
            say(
                f"{name} has no admin yet, and its code cannot be saved in {file}: "
                f"{error.strerror}. Correct that and restart, or list `admins` in the settings."
            )
        else:
            say(f"{name} has no admin yet. In a direct message, send the bot the code in {file}")
