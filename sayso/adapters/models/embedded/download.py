"""A child program that downloads one model from the Hugging Face hub into the hub's usual cache."""

import json
import logging
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import huggingface_hub as hub
from filelock import FileLock
from huggingface_hub.errors import HfHubHTTPError

from sayso.adapters.models.embedded.weights import DEMO, HUB_NAME, SHARD

# Pinned, because the converter and the prompts were made for exactly these weights.
DEMO_REVISION = "a10cc1512eabd3dde888204e902eca88bddb4951"
DEMO_FILES = ("config.json", "tokenizer.json", "model.safetensors")
PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
LISTING_SECONDS = 10


def report(**fields: str) -> None:
    print(json.dumps(fields), flush=True)


def list_files(repo: str) -> list[str]:
    """List a repository's files. This is not retried, so it fails quickly when offline."""
    info = hub.model_info(repo, timeout=LISTING_SECONDS)
    return sorted(file.rfilename for file in info.siblings or ())


def choose(files: list[str], *, quant: str | None, file: str | None) -> list[str]:
    """Choose the files of one model: a single file, or all its shards in order."""
    models: dict[str, list[str]] = {}
    for name in files:
        # An mmproj file is a vision add-on, not a model.
        if name.endswith(".gguf") and "mmproj" not in name.lower():
            models.setdefault(SHARD.sub("", name), []).append(name)
    if not models:
        raise LookupError("the repository holds no GGUF file")
    if file:
        matches = [name for name in models if name == SHARD.sub("", file)]
    else:
        matches = [
            name
            for wanted in ([quant] if quant else PREFERRED_QUANTS)
            for name in models
            if re.search(rf"(^|[-._/]){re.escape(wanted)}[-./]", name, re.IGNORECASE)
        ]
    if matches:
        return models[matches[0]]
    if len(models) == 1 and not (file or quant):
        return next(iter(models.values()))
    raise LookupError(f"name one of its files, which are {', '.join(models)}")


def fetch_gguf(name: str) -> Path:
    parts = HUB_NAME.fullmatch(name)
    assert parts
    repo = parts["repo"]
    files = choose(list_files(repo), quant=parts["quant"], file=parts["file"])
    report(say=f"Downloading {files[0]} from {repo}. This happens once.")
    paths = [hub.hf_hub_download(repo, file) for file in files]
    return Path(paths[0])  # llama.cpp finds the other shards beside the first.


def fetch_demo(folder: Path) -> Path:
    from sayso.adapters.models.embedded.convert import convert  # Only the demo needs numpy.

    cached = (hub.try_to_load_from_cache(DEMO, file, revision=DEMO_REVISION) for file in DEMO_FILES)
    if not all(isinstance(path, str) for path in cached):
        list_files(DEMO)
        report(say=f"Downloading {DEMO} (724 MB). This happens once.")
    paths = [hub.hf_hub_download(DEMO, file, revision=DEMO_REVISION) for file in DEMO_FILES]
    target = folder / f"{DEMO.partition('/')[2]}-Q8_0.gguf"
    with FileLock(target.with_suffix(".lock")):  # Two gateways may share the folder.
        if not target.exists():
            report(say=f"Converting it to {target}.")
            convert(Path(paths[0]).parent, target)
    return target


def explain(error: Exception) -> str:
    if isinstance(error, HfHubHTTPError) and error.response is not None:
        status = error.response.status_code
        if status in (401, 404):  # Without a token, the hub does not reveal which is the case.
            return f"it does not exist, or needs HF_TOKEN (HTTP {status})"
        return f"the hub refused (HTTP {status})"
    text = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    # The hub's HTTP library depends on its version.
    if type(error).__module__.startswith(("httpx", "requests")):
        return f"{hub.constants.ENDPOINT} cannot be reached ({text})"
    return text


def exit_with_the_gateway() -> None:
    """Wait until standard input closes, and then end this process."""
    while os.read(0, 1):
        pass
    # This gives the main thread a chance to remove partial files.
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(1)
    os._exit(1)  # A transfer in native code does not notice the signal.


def main() -> None:
    config = json.loads(sys.stdin.readline())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    hub.logging.set_verbosity(logging.ERROR)  # The gateway reports a failure, in one line.
    threading.Thread(target=exit_with_the_gateway, daemon=True).start()
    name = config["name"]
    try:
        report(path=str(fetch_demo(Path(config["folder"])) if name == DEMO else fetch_gguf(name)))
    except Exception as error:  # The hub's client also raises its HTTP library's exceptions.
        report(error=explain(error))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        os._exit(130)
    # Exit at once, so that the SIGTERM after the last report cannot interrupt Python's shutdown.
    os._exit(0)
