"""The public tests that every channel must pass. They need pytest and pytest-asyncio."""

import pytest

pytest.register_assert_rewrite("sayso.testing.contract", "sayso.testing.optional")

from sayso.testing.contract import ChannelContract  # noqa: E402
from sayso.testing.optional import FileContract, GroupContract, RestartContract  # noqa: E402
from sayso.testing.platform import FilePlatform, GroupPlatform, Platform, Post  # noqa: E402

__all__ = [
    "ChannelContract",
    "FileContract",
    "FilePlatform",
    "GroupContract",
    "GroupPlatform",
    "Platform",
    "Post",
    "RestartContract",
]
