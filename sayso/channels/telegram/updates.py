"""Hand an update to the receiver, whether it was polled or posted."""

from collections.abc import Awaitable, Callable
from functools import partial

from sayso.channels.inbound import multipart
from sayso.channels.port import Click, Receiver
from sayso.channels.telegram.body import full_name
from sayso.channels.telegram.parser import Reader
from sayso.runtime.core.values import Json

KINDS = ["message", "edited_message", "callback_query"]  # Bots are not told of deletions.
Press = Callable[[str, Click], Awaitable[None]]  # With the id under which to answer it.


async def pass_on(
    whole: list[Json], reader: Reader, receiver: Receiver, press: Press, *, before: float
) -> None:
    """`whole` is what was sent as one thing. Messages sent `before` that time are a backlog.

    Only the receiver's errors are raised. Telegram would send an unreadable update again for ever.
    """
    try:
        call = _translate(whole, reader, receiver, press, before)
    except Exception as error:
        call = partial(receiver.unreadable, error)
    if call:
        await call()


def _translate(
    whole: list[Json], reader: Reader, receiver: Receiver, press: Press, before: float
) -> Callable[[], Awaitable[None]] | None:
    if query := whole[0].get("callback_query"):
        user = query["from"]
        click = Click(str(user["id"]), full_name(user), str(query.get("data", "")))
        return partial(press, query["id"], click)
    if edited := whole[0].get("edited_message"):
        if "location" in edited:  # A live location is edited every few seconds.
            return None
        edited = {"edit_date": edited["date"]} | edited
        incoming = reader.read(edited, backlog=False)
        return partial(receiver.message, incoming) if incoming else None
    messages = [update.get("message", {}) for update in whole]
    # Telegram announces the move in both chats, but either notice may be all that we get.
    if new := messages[0].get("migrate_to_chat_id"):
        return partial(receiver.moved, str(messages[0]["chat"]["id"]), str(new))
    if old := messages[0].get("migrate_from_chat_id"):
        return partial(receiver.moved, str(old), str(messages[0]["chat"]["id"]))
    read = (reader.read(one, backlog=one.get("date", 0) < before) for one in messages)
    spoken = [incoming for incoming in read if incoming]
    return partial(receiver.message, multipart.join(spoken)) if spoken else None
