"""A model that runs on this machine, for use without a key.

Downloading and serving each happen in a child process, so that the gateway never imports numpy,
the hub's client or llama.cpp, and a crash in native code does not take it down.
"""

from collections.abc import Callable
from pathlib import Path

from sayso.adapters.models.embedded import demo, weights
from sayso.runtime.core import diagnostics
from sayso.runtime.ports.model import Model, ModelError

CONTEXT_TOKENS = 8192
PACKAGES = ("xllamacpp", "gguf", "huggingface_hub", "numpy")

# On a CPU, thinking delays a reply by minutes. Templates without this switch ignore it.
PARAMETERS = {"chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 2048}


async def start(
    name: str | None, *, folder: Path, context_tokens: int | None, say: Callable[[str], None]
) -> Model:
    """Get the named model, or the default one, and serve it. Raises `ModelError`."""
    if extra := diagnostics.missing_extra("embedded", *PACKAGES):
        raise ModelError(f"Without a key such as OPENAI_API_KEY, the embedded model needs {extra}")
    # Imported late: the downloader lives in this package too, and has no use for the OpenAI SDK.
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
