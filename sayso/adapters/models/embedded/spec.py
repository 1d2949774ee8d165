"""The `embedded` provider."""

from collections.abc import Callable
from pathlib import Path

from sayso.adapters.models import embedded
from sayso.config.models import ModelSettings
from sayso.config.registry import LocalProvider
from sayso.runtime.core.diagnostics import Finding, missing_extra
from sayso.runtime.ports.model import Model


class Embedded(LocalProvider):
    name = "embedded"
    description = "runs on this machine."
    menu_line = "A small model on this machine. No key, and good only for a first look"
    trace_name = "llama.cpp"
    rank = 40

    def validate(self, model: ModelSettings) -> None:
        if model.thinking or model.max_tokens:
            raise ValueError("the embedded model takes neither thinking nor max_tokens")

    async def start(self, model: ModelSettings, folder: Path, say: Callable[[str], None]) -> Model:
        return await embedded.start(
            model.name, folder=folder, context_tokens=model.context_tokens, say=say
        )

    def diagnose(self) -> Finding:
        """Only look for the packages. A start could need a download and gigabytes of memory."""
        if extra := missing_extra("embedded", *embedded.PACKAGES):
            fix = "Or choose another model."
            return Finding("problem", f"The embedded model needs {extra}", fix)
        return Finding("ok", "The embedded model's packages are installed. It was not started.")


SPEC = Embedded()
