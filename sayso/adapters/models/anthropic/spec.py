"""The `anthropic` provider."""

import re
from typing import TYPE_CHECKING

from sayso.config.models import ModelSettings
from sayso.config.registry import HostedProvider

if TYPE_CHECKING:
    from sayso.runtime.models.adaptations import Adaptations
    from sayso.runtime.ports.model import Model


class Anthropic(HostedProvider):
    name = "anthropic"
    description = "is any server with Anthropic's Messages API."
    menu_line = "Anthropic, with a key from https://console.anthropic.com/settings/keys"
    rank = 20
    default_model = "claude-sonnet-5-6"
    model_prefix = "claude"
    context_tokens = 200_000
    addresses = ("https://api.anthropic.com", "https://api.anthropic.com/v1")
    operations = ("messages",)

    def recognizes(self, base_url: str) -> bool:
        return bool(re.search(r"/v1/messages/?(\?|\s*$)", base_url))

    def listing(self, model: ModelSettings) -> tuple[str, dict[str, str]]:
        headers = {"X-Api-Key": model.key, "anthropic-version": "2023-06-01"}
        url = f"{model.address.removesuffix('/v1')}/v1/models?limit=1000"
        return url, headers | model.request_headers

    def create(self, model: ModelSettings, adaptations: "Adaptations | None") -> "Model":
        from sayso.adapters.models.anthropic.model import AnthropicModel

        return AnthropicModel(
            model.model_name,
            max_tokens=model.max_tokens,
            thinking=model.thinking,
            parameters=model.parameters,
            adaptations=adaptations,
            **self.client_arguments(model),
        )


SPEC = Anthropic()
