"""Start each occurrence once."""

from sayso.runtime.deps import Deps


async def keep_time(deps: Deps) -> None:
    """The standing work, until cancelled."""
