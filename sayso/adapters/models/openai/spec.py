"""The `openai` provider, and the base class of providers with an OpenAI-compatible API."""

import re
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from sayso.config.endpoints import OPENAI_URL
from sayso.config.fields import AnyCase, Table
from sayso.config.models import ModelSettings
from sayso.config.registry import HostedProvider
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import Json

if TYPE_CHECKING:
    from sayso.runtime.models.adaptations import Adaptations
    from sayso.runtime.ports.model import Model


class CompatibleOptions(Table):
    api: Annotated[Literal["chat", "responses"], AnyCase] | None = Field(
        None,
        description="Chat completions or the Responses API. "
        "Default: `responses` for OpenAI's models at OpenAI and Azure.",
    )


class CompatibleProvider(HostedProvider):
    """A provider that offers OpenAI's chat completions or Responses API."""

    options: type[Table] = CompatibleOptions
    operations = ("chat/completions", "responses")
    key_settings = "api_key"  # The settings to check when the server refuses the key.

    def validate(self, model: ModelSettings) -> None:
        if self.uses_responses(model):
            for name in ("reasoning", "text"):
                if not isinstance(model.parameters.get(name, {}), dict):
                    raise ValueError(f"parameters.{name} should be a table")

    def uses_responses(self, model: ModelSettings) -> bool:
        """Whether requests go to the Responses API."""
        if model.options.api:
            return bool(model.options.api == "responses")
        return model.endpoint.operation == "responses" or self.prefers_responses(model)

    def prefers_responses(self, model: ModelSettings) -> bool:
        """Whether to use the Responses API when the settings do not choose."""
        return False

    def create(self, model: ModelSettings, adaptations: "Adaptations | None") -> "Model":
        from sayso.adapters.models.openai.model import OpenAIModel, ResponsesModel

        parameters: Json = {}
        if model.max_tokens:
            name = "max_completion_tokens" if self._is_openai_api(model) else "max_tokens"
            parameters[name] = model.max_tokens
        if model.thinking:
            parameters |= self.thinking_parameters(model, model.thinking)
        model_class = ResponsesModel if self.uses_responses(model) else OpenAIModel
        return model_class(
            model.model_name,
            parameters=parameters | model.parameters,
            key_advice=Text("Check the model's {keys}.", keys=self.key_settings),
            adaptations=adaptations,
            **self.client_arguments(model),
        )

    def thinking_parameters(self, model: ModelSettings, thinking: str) -> Json:
        """The request parameters that express the `thinking` setting."""
        effort = {"off": "none", "on": "medium"}.get(thinking, thinking)
        parameters: Json = {"reasoning_effort": effort}
        if not self._is_openai_api(model):  # In vLLM and llama.cpp, the chat template decides.
            parameters["chat_template_kwargs"] = {"enable_thinking": thinking != "off"}
        return parameters

    def _is_openai_api(self, model: ModelSettings) -> bool:
        """Whether the server expects exactly the parameters that OpenAI's own does."""
        return model.endpoint.at_openai or model.endpoint.at_azure or self.uses_responses(model)


class OpenAI(CompatibleProvider):
    name = "openai"
    description = "is any OpenAI-compatible server."
    menu_line = "OpenAI, with a key from https://platform.openai.com/api-keys"
    rank = 10
    is_default = True
    default_model = "gpt-5.4-mini"
    model_prefix = "gpt"
    context_tokens = 128_000
    addresses = (OPENAI_URL,)

    def prefers_responses(self, model: ModelSettings) -> bool:
        """OpenAI's newest models call tools only through the Responses API."""
        endpoint = model.endpoint
        azure_v1 = endpoint.at_azure and endpoint.url.endswith("/openai/v1")
        return endpoint.at_openai or (azure_v1 and bool(re.match(r"gpt-\d|o\d", model.model_name)))


SPEC = OpenAI()
