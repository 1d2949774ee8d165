"""From a model's name to a GGUF file on this machine."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from sayso.adapters import child_process
from sayso.runtime.ports.model import ModelError

DEFAULT = "Qwen/Qwen3-1.7B-GGUF"
DEMO = "HuggingFaceTB/SmolLM2-360M-Instruct"

HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*?)(?<!\.gguf)(:(?P<quant>[\w.-]+)|/(?P<file>.+\.gguf))?"
)
SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")

Say = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Weights:
    path: Path
    label: str
    demo: bool = False


class Unavailable(ModelError):
    """The hub did not give us the model."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"Could not download {name}: {reason}.")
        self.reason = reason


async def find(name: str | None, folder: Path, say: Say) -> Weights:
    try:
        return await (_named(name, folder, say) if name else _default(folder, say))
    except OSError as error:
        raise ModelError(f"Could not get the embedded model: {error}") from error


async def _default(folder: Path, say: Say) -> Weights:
    try:
        return await _named(DEFAULT, folder, say)
    except Unavailable as error:
        say(f"{error} Using a small demo model instead, which makes many mistakes.")
    try:
        return await _named(DEMO, folder, say)
    except Unavailable as error:
        raise ModelError(
            f"No model is on this machine, and none could be downloaded: {error.reason}. "
            "Check the network, or name a GGUF file or a model server under [models.default]."
        ) from error


async def _named(name: str, folder: Path, say: Say) -> Weights:
    if name == DEMO:
        path = await _from_hub(name, folder, say)
        return Weights(path, f"{name.partition('/')[2]} (demo model)", demo=True)
    # Path.expanduser raises for an unknown user, which is only one more missing file.
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
    if not path.is_file():
        if not HUB_NAME.fullmatch(name):
            raise ModelError(
                f"There is no model file at {path}. Name a GGUF file, or a repository as "
                "owner/repo, owner/repo:QUANT or owner/repo/file.gguf."
            )
        path = await _from_hub(name, folder, say)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError(f"{path} is not a GGUF file.")
    return Weights(path, SHARD.sub("", path.name).removesuffix(".gguf"))


async def _from_hub(name: str, folder: Path, say: Say) -> Path:
    """Download once, and note where the file went, so that later starts ask nobody."""
    note = folder / f"{quote(name, safe='')}.path"
    if note.is_file() and (path := Path(note.read_text(encoding="utf-8"))).is_file():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    path = await _download(name, folder, say)
    note.write_text(str(path), encoding="utf-8")
    return path


async def _download(name: str, folder: Path, say: Say) -> Path:
    # A process, unlike a thread, can be stopped in mid-transfer. It draws its bar on our stderr.
    process = await child_process.start(
        "-m",
        f"{__package__}.download",
        orders={"name": name, "folder": str(folder.absolute())},
        inherit=child_process.HUB_SETTINGS,
    )
    try:
        while report := await child_process.report(process):
            if "path" in report:
                return Path(report["path"])
            if "error" in report:
                raise Unavailable(name, report["error"])
            say(report["say"])
    finally:
        await child_process.stop(process)
    raise ModelError(f"The download of {name} was interrupted.")
