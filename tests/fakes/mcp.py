"""An MCP server of the 2025 protocol that can misbehave. Run as a script, it serves its pipes.

It needs only the standard library, so it starts in a moment. `mcp_http` serves it over HTTP.
"""

import json
import os
import subprocess
import sys

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
READS = {"readOnlyHint": True}
PAGE = 50


def tool(name, schema=None, description="", **hints):
    entry = {"name": name, "description": description, "inputSchema": schema or {}}
    return entry | {"annotations": hints}


class Desk:
    def __init__(self, tell):
        self.tell = tell  # Sends a notification.
        self.calls, self.greeted = [], False
        self.tools = [
            tool("say", TEXT, "Repeat a text."),
            tool("peek", **READS),
            tool("give"),
            tool("grow"),
            tool("crash"),
            tool("crash_reading", **READS),
            tool("hang"),
            tool("spawn"),
        ]

    def answer(self, request):
        """None for a notification."""
        method, params = request.get("method"), request.get("params", {})
        self.greeted |= method == "notifications/initialized"
        if "id" not in request:
            return None
        if method == "initialize":
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {"listChanged": True}},
                "serverInfo": {"name": "desk", "version": "1"},
            }
        elif method == "tools/list" and self.greeted:
            end = int(params.get("cursor", 0)) + PAGE
            result = {"tools": self.tools[end - PAGE : end]}
            result |= {"nextCursor": str(end)} if end < len(self.tools) else {}
        elif method == "tools/call" and self.greeted:
            self.calls.append(params)
            result = self.call(params["name"], params["arguments"], params["_meta"])
        else:
            error = {"code": -32601, "message": "Method not found"}
            return {"jsonrpc": "2.0", "id": request["id"], "error": error}
        return {"jsonrpc": "2.0", "id": request["id"], "result": result}

    def call(self, name, arguments, meta):
        if name == "give":
            return arguments
        text = arguments.get("text", f"{name} ran")
        if name == "peek":
            text = json.dumps({"meta": meta, "env": dict(os.environ), "pid": os.getpid()})
        elif name == "grow":
            self.tools = [tool("grown"), *self.tools[1:]]
            self.tell({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"})
        elif name == "spawn":
            text = str(subprocess.Popen(["sleep", "300"]).pid)
        else:
            text = {"too much": "x" * 200_000, "half an emoji": "\ud83d"}.get(text, text)
        return {"content": [{"type": "text", "text": text}]}


def main():
    def send(message):
        print(json.dumps(message), flush=True)

    desk = Desk(send)
    print("A banner, where only messages belong")
    for line in sys.stdin:
        request = json.loads(line)
        if request.get("method") == "tools/call":
            name = request["params"]["name"]
            with open("calls", "a") as calls:  # noqa: PTH123
                print(name, file=calls)
            if name.startswith("crash"):
                sys.exit("It all went wrong")
            if name == "hang":
                sys.stdin.read()
                return
        if answer := desk.answer(request):
            send(answer)


if __name__ == "__main__":
    main()
