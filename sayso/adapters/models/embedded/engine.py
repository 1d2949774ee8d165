"""A child program that serves one GGUF file with llama.cpp.

It is run by its path and imports nothing from Sayso, which keeps it small and quick to start.
"""

import json
import os
import sys
import threading
import urllib.request
from typing import Any

import xllamacpp  # type: ignore[import-untyped]


def threads() -> int:
    """Use half of the CPUs. llama.cpp's threads busy-wait, and are very slow on a shared core."""
    if sys.platform == "linux":
        cpus = len(os.sched_getaffinity(0))
    else:
        cpus = os.cpu_count() or 1
    return max(1, min(cpus // 2, 8))


def serve(config: dict[str, Any]) -> Any:
    params = xllamacpp.CommonParams()
    params.model.path = config["path"]
    params.chat_template = config["template"] or ""
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.api_keys = [config["key"]]
    params.ui = False
    params.endpoint_slots = False
    params.n_ctx = config["context_tokens"]
    params.n_parallel = 1
    # The cache for prompts that are evicted from the slot. The default is 8 GiB.
    params.cache_ram_mib = 1024
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads()
    params.verbosity = 1  # Errors only.
    return xllamacpp.Server(params)


def context_tokens(address: str, key: str) -> int:
    """Ask the server for its context window, which is at most what the model was trained for."""
    request = urllib.request.Request(f"{address}/props", headers={"Authorization": f"Bearer {key}"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request) as response:
        return int(json.load(response)["default_generation_settings"]["n_ctx"])


def exit_with_the_gateway() -> None:
    while os.read(0, 1):
        pass
    os._exit(0)  # Nothing needs saving, and an orderly stop would wait for the current reply.


def main() -> None:
    config = json.loads(sys.stdin.readline())
    watcher = threading.Thread(target=exit_with_the_gateway, daemon=True)
    watcher.start()
    with os.fdopen(os.dup(1), "w") as reports:
        os.dup2(2, 1)  # Send native code's output to the log, so that it is not read as a report.
        server = serve(config)
        address = server.listening_address
        ready = {"address": address, "context_tokens": context_tokens(address, config["key"])}
        print(json.dumps(ready), file=reports)
    watcher.join()


if __name__ == "__main__":
    main()
