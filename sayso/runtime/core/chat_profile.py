"""The settings of one group chat, as the engine uses them."""

from dataclasses import dataclass
from typing import Literal

PostsFrom = Literal["members", "anyone", "nobody"]


@dataclass(frozen=True, slots=True)
class ChatProfile:
    """A `[channels.NAME.chats.ID]` table. It also applies to the chat's threads."""

    agent: str | None = None  # It replaces the channel's agent, and can be used only in this chat.
    instructions: str = ""  # Added to the system message.
    workspace: str | None = None  # It replaces the default workspace of any agent in this chat.
    mentions_only: bool = False
    posts_from: PostsFrom = "members"  # Who may use `post_message` to write here.


NO_PROFILE = ChatProfile()
