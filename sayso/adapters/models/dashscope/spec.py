"""The `dashscope` provider."""

from typing import Annotated, Literal

from pydantic import Field

from sayso.adapters.models.openai.spec import CompatibleOptions, CompatibleProvider
from sayso.config.fields import AnyCase
from sayso.config.models import ModelSettings
from sayso.runtime.core.values import Json

Region = Literal["beijing", "singapore", "virginia", "hongkong"]
REGIONS: dict[Region, str] = {
    "beijing": "https://dashscope.aliyuncs.com/compatible-mode/v1",
    "singapore": "https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
    "virginia": "https://dashscope-us.aliyuncs.com/compatible-mode/v1",
    "hongkong": "https://cn-hongkong.dashscope.aliyuncs.com/compatible-mode/v1",
}


class DashScopeOptions(CompatibleOptions):
    region: Annotated[Region, AnyCase] | None = Field(
        None, description="Which of DashScope's regions the key is for."
    )


class DashScope(CompatibleProvider):
    name = "dashscope"
    description = "serves Alibaba Cloud's Qwen models."
    menu_line = "Qwen, with a key from Alibaba Cloud's Model Studio"
    rank = 30
    options = DashScopeOptions
    default_model = "qwen-plus"
    model_prefix = "qwen"
    context_tokens = 128_000
    addresses = tuple(REGIONS.values())
    regions = tuple(REGIONS)
    key_settings = "api_key and region"

    def validate(self, model: ModelSettings) -> None:
        if model.options.region and model.base_url:
            raise ValueError("region and base_url both say where the server is. Keep one")
        super().validate(model)

    def address(self, model: ModelSettings) -> str:
        return REGIONS[model.options.region] if model.options.region else super().address(model)

    def thinking_parameters(self, model: ModelSettings, thinking: str) -> Json:
        if self.uses_responses(model):
            return super().thinking_parameters(model, thinking)
        return {"enable_thinking": thinking != "off"}


SPEC = DashScope()
