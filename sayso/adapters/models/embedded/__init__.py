"""A model that runs on this machine, for use without a key.

Downloading and serving each happen in a child process. The gateway thus never imports numpy, the
Hugging Face client or llama.cpp, and a crash in native code does not stop it.
"""

from collections.abc import Callable
from pathlib import Path

from sayso.runtime.core import diagnostics
from sayso.runtime.ports.model import Model, ModelError

CONTEXT_TOKENS = 8192
PACKAGES = ("xllamacpp", "gguf", "huggingface_hub", "numpy")

# On a CPU, thinking delays a reply by minutes. Templates without this switch ignore it.
PARAMETERS = {"chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 2048}


async def start(
    name: str | None, *, folder: Path, context_tokens: int | None, say: Callable[[str], None]
) -> Model:
    """Download the named or default model if needed, and serve it. Raises `ModelError`."""
    if extra := diagnostics.missing_extra("embedded", *PACKAGES):
        raise ModelError(f"Without a key such as OPENAI_API_KEY, the embedded model needs {extra}")
    # These are imported late because this package is also imported to read its spec, and by the
    # download process. Neither needs the OpenAI SDK.
    from sayso.adapters.models.embedded import demo, weights
    from sayso.adapters.models.embedded.server import LocalModel

    found = await weights.find(name, folder, say)
    model = LocalModel(
        found.label,
        found.path,
        context_tokens=context_tokens or CONTEXT_TOKENS,
        template=demo.TEMPLATE if found.demo else None,
        parameters=demo.PARAMETERS if found.demo else PARAMETERS,
    )
    await model.start()
    return demo.DemoModel(model) if found.demo else model
