"""Resolves a model's name to a GGUF file on this machine, downloading it if necessary."""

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

Announce = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Weights:
    path: Path
    label: str
    demo: bool = False


class Unavailable(ModelError):
    """The model could not be downloaded from the hub."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"Could not download {name}: {reason}.")
        self.reason = reason


async def find(name: str | None, folder: Path, say: Announce) -> Weights:
    try:
        return await (_find_named(name, folder, say) if name else _find_default(folder, say))
    except OSError as error:
        raise ModelError(f"Could not get the embedded model: {error}") from error


async def _find_default(folder: Path, say: Announce) -> Weights:
    try:
        return await _find_named(DEFAULT, folder, say)
    except Unavailable as error:
        say(f"{error} Using a small demo model instead, which makes many mistakes.")
    try:
        return await _find_named(DEMO, folder, say)
    except Unavailable as error:
        raise ModelError(
            f"No model is on this machine, and none could be downloaded: {error.reason}. "
            "Check the network, or name a GGUF file or a model server under [models.default]."
        ) from error


async def _find_named(name: str, folder: Path, say: Announce) -> Weights:
    if name == DEMO:
        path = await _from_hub(name, folder, say)
        return Weights(path, f"{name.partition('/')[2]} (demo model)", demo=True)
    # Path.expanduser would raise for an unknown user, which should count as a missing file.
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


async def _from_hub(name: str, folder: Path, say: Announce) -> Path:
    """Download a model once and record its path, so that later starts need no network."""
    path_file = folder / f"{quote(name, safe='')}.path"
    if path_file.is_file() and (path := Path(path_file.read_text(encoding="utf-8"))).is_file():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    path = await _download(name, folder, say)
    path_file.write_text(str(path), encoding="utf-8")
    return path


async def _download(name: str, folder: Path, say: Announce) -> Path:
    # A process, unlike a thread, can be stopped during a transfer. Its progress bar goes to our
    # stderr.
    process = await child_process.start(
        "-m",
        f"{__package__}.download",
        config={"name": name, "folder": str(folder.absolute())},
        inherit=child_process.HUB_SETTINGS,
    )
    try:
        while report := await child_process.read_report(process):
            if "path" in report:
                return Path(report["path"])
            if "error" in report:
                raise Unavailable(name, report["error"])
            say(report["say"])
    finally:
        await child_process.stop(process)
    raise ModelError(f"The download of {name} was interrupted.")
