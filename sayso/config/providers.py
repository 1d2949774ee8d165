"""What is known of each hosted provider before any setting is read."""

from dataclasses import dataclass
from typing import Literal

Region = Literal["beijing", "singapore", "virginia", "hongkong"]

REGIONS: dict[str, str] = {
    "beijing": "https://dashscope.aliyuncs.com/compatible-mode/v1",
    "singapore": "https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
    "virginia": "https://dashscope-us.aliyuncs.com/compatible-mode/v1",
    "hongkong": "https://cn-hongkong.dashscope.aliyuncs.com/compatible-mode/v1",
}


@dataclass(frozen=True)
class Provider:
    model: str
    family: str  # How the names of its models begin.
    context_tokens: int
    addresses: tuple[str, ...]  # Its own servers. The first is the default.


# Where several have a key, the first one here serves the default model.
PROVIDERS = {
    "openai": Provider("gpt-5.4-mini", "gpt", 128_000, ("https://api.openai.com/v1",)),
    "anthropic": Provider(
        "claude-sonnet-5-6",
        "claude",
        200_000,
        ("https://api.anthropic.com", "https://api.anthropic.com/v1"),
    ),
    "dashscope": Provider("qwen-plus", "qwen", 128_000, tuple(REGIONS.values())),
}
