"""The [voice] table."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ValidationInfo, field_validator, model_validator

from sayso.config.endpoints import ApiUrl
from sayso.config.fields import AnyCase, Duration, Secret, Table, Text
from sayso.runtime.core import diagnostics


class Voice(Table):
    provider: Annotated[Literal["openai", "local"], AnyCase] | None = None
    base_url: ApiUrl | None = None
    api_key: Secret | None = None
    model: Text | None = None
    language: Annotated[Text, AnyCase] | None = None
    timeout: Duration = 300

    @field_validator("model")
    @classmethod
    def _folder_starts_at_the_file(cls, model: str, info: ValidationInfo) -> str:
        if info.data.get("provider") != "local":
            return model
        folder = Path((info.context or {}).get("folder", "."), Path(model).expanduser())
        return str(folder.resolve()) if (folder / "model.bin").exists() else model

    @model_validator(mode="after")
    def _keys_fit_the_provider(self) -> Self:
        if self.provider == "local" and self.remote:
            raise ValueError('provider = "local" takes neither base_url nor api_key')
        if self.provider == "local" and (
            extra := diagnostics.missing_extra("voice", "faster_whisper")
        ):
            raise ValueError(f'provider = "local" needs {extra}')
        if self.model_fields_set and self.provider != "local" and not self.remote:
            raise ValueError(
                'give api_key for OpenAI, base_url for another server, or provider = "local"'
            )
        if self.language and not re.fullmatch("[a-z]{2,3}", self.language):
            raise ValueError('language should be a code such as "en" or "de"')
        return self

    @property
    def remote(self) -> bool:
        return bool(self.base_url or self.api_key)
