"""The [knowledge] table."""

import re
from typing import Self

from pydantic import Field, model_validator

from sayso.config.endpoints import BaseUrl
from sayso.config.fields import Duration, Folder, Secret, Table, Text
from sayso.runtime.core.values import DEFAULT_TENANT

LOCAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class KnowledgeFolder(Table):
    path: Folder
    agent: Text | None = None
    tenant: Text = DEFAULT_TENANT

    @model_validator(mode="after")
    def _has_an_agent(self) -> Self:
        if self.tenant != DEFAULT_TENANT and not self.agent:
            raise ValueError("name the agent of that tenant which gets this folder")
        return self


class Embeddings(Table):
    model: Text = LOCAL_MODEL
    base_url: BaseUrl | None = None  # None: fastembed.
    api_key: Secret | None = None
    path: Folder | None = None
    min_similarity: float = Field(0.3, ge=-1, le=1)

    @model_validator(mode="after")
    def _one_way_or_the_other(self) -> Self:
        if self.base_url and "model" not in self.model_fields_set:
            raise ValueError("name the model that the endpoint should use")
        if self.base_url and self.path:
            raise ValueError("path is for a local model, and base_url for an endpoint. Keep one")
        if self.api_key and not self.base_url:
            raise ValueError('api_key needs a base_url, such as "https://api.openai.com/v1"')
        return self


class Knowledge(Table):
    folders: dict[str, KnowledgeFolder] = Field(default_factory=dict)
    rescan: Duration = 5
    embeddings: Embeddings | None = None

    @model_validator(mode="after")
    def _names_can_begin_a_path(self) -> Self:
        for name in self.folders:
            if not re.fullmatch(r"[\w-]{1,40}", name):
                raise ValueError(f"folders.{name}: choose a name of letters and digits")
        return self
