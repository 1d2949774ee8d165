"""The program that serves one GGUF file with llama.cpp.

It is run by its path and imports nothing of Sayso's, which keeps it small and quick to start.
"""

import json
import os
import sys
import threading
import urllib.request
from typing import Any

import xllamacpp  # type: ignore[import-untyped]


def threads() -> int:
    """Half of the CPUs: llama.cpp's threads spin, and crawl when they must share a core."""
    if sys.platform == "linux":
        cpus = len(os.sched_getaffinity(0))
    else:
        cpus = os.cpu_count() or 1
    return max(1, min(cpus // 2, 8))


def serve(orders: dict[str, Any]) -> Any:
    params = xllamacpp.CommonParams()
    params.model.path = orders["path"]
    params.chat_template = orders["template"] or ""
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.api_keys = [orders["key"]]
    params.ui = False
    params.endpoint_slots = False
    params.n_ctx = orders["context_tokens"]
    params.n_parallel = 1
    params.cache_ram_mib = 1024  # Prompts that lose the slot are kept here. The default is 8 GiB.
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads()
    params.verbosity = 1  # Errors only.
    return xllamacpp.Server(params)


def context_tokens(address: str, key: str) -> int:
    """The window that the server settled on: never more than the model was trained for."""
    request = urllib.request.Request(f"{address}/props", headers={"Authorization": f"Bearer {key}"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request) as response:
        return int(json.load(response)["default_generation_settings"]["n_ctx"])


def exit_with_the_gateway() -> None:
    while os.read(0, 1):
        pass
    os._exit(0)  # Nothing needs saving, and an orderly stop would wait for the current reply.


def main() -> None:
    orders = json.loads(sys.stdin.readline())
    watcher = threading.Thread(target=exit_with_the_gateway, daemon=True)
    watcher.start()
    with os.fdopen(os.dup(1), "w") as reports:
        os.dup2(2, 1)  # Whatever native code prints is a log line, not a report.
        server = serve(orders)
        address = server.listening_address
        ready = {"address": address, "context_tokens": context_tokens(address, orders["key"])}
        print(json.dumps(ready), file=reports)
    watcher.join()


if __name__ == "__main__":
    main()
