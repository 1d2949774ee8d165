"""The public tests that every channel must pass. They need pytest and pytest-asyncio."""

import pytest

pytest.register_assert_rewrite("sayso.testing.contract")

from sayso.testing.contract import ChannelContract  # noqa: E402
from sayso.testing.platform import Platform, Post  # noqa: E402

__all__ = ["ChannelContract", "Platform", "Post"]
