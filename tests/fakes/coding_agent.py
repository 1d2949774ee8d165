"""A small coding agent on the official library of the Agent Client Protocol.

Like a real one, it asks its model what to do, runs tools itself, and keeps its sessions in its home
folder. Some of its tools make it misbehave.
"""

import asyncio
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import acp
from acp import schema

OPTIONS = [
    schema.PermissionOption(option_id=f"id-{kind}", name=kind, kind=kind)
    for kind in ("allow_always", "allow_once", "reject_once")
]


def ask_model(messages):
    body = {"model": "its-own-choice", "messages": messages, "tools": [{"name": "Bash"}]}
    request = urllib.request.Request(
        f"{os.environ['ANTHROPIC_BASE_URL']}/v1/messages",
        json.dumps(body | {"stream": True}).encode(),
        {"x-api-key": os.environ["ANTHROPIC_API_KEY"]},
    )
    with urllib.request.urlopen(request) as answer:
        events = [json.loads(line[5:]) for line in answer if line.startswith(b"data:")]
    block, delta = events[1]["content_block"], events[2]["delta"]
    return delta["text"] if "text" in delta else [block["name"], json.loads(delta["partial_json"])]


class Agent:
    def on_connect(self, client):
        self.client = client

    async def initialize(self, protocol_version, **_):
        can = schema.AgentCapabilities(load_session="FORGETFUL" not in os.environ)
        return schema.InitializeResponse(protocol_version=protocol_version, agent_capabilities=can)

    async def new_session(self, **_):
        self.session, self.messages = uuid.uuid4().hex, []
        return schema.NewSessionResponse(session_id=self.session)

    async def load_session(self, session_id, **_):
        self.session = session_id
        if not self.file.exists():
            raise acp.RequestError.resource_not_found(session_id)
        self.messages = json.loads(self.file.read_text())
        await self.say("A replay of the history.")

    async def cancel(self, **_):
        self.turn.cancel()

    async def prompt(self, prompt, **_):
        self.remember("user", prompt[0].text)
        self.turn = asyncio.create_task(self.work())
        await asyncio.wait([self.turn])
        reason = "cancelled" if self.turn.cancelled() else self.turn.result()
        return schema.PromptResponse(stop_reason=reason)

    async def work(self):
        while True:
            try:
                reply = await asyncio.to_thread(ask_model, self.messages)
            except urllib.error.HTTPError as error:
                reply = f"Error {error.code}."
            self.remember("assistant", json.dumps(reply))
            if isinstance(reply, str):
                await self.say(reply)
                return "end_turn"
            if reply[0] == "Stop":
                return reply[1]["reason"]
            result = await getattr(self, reply[0].lower())(**reply[1])
            self.remember("user", f"Result: {result}")

    async def bash(self, command, description):
        return await self.run(command, asks=True)

    async def unasked(self, command):
        return await self.run(command, asks=False)

    async def late(self, command):
        return await self.run(command, asks=True, after=Path("go-on"))

    async def run(self, command, *, asks, after=None):
        call = {"tool_call_id": uuid.uuid4().hex, "title": command, "kind": "execute"}
        call["raw_input"] = {"command": command}
        await self.send(schema.ToolCallStart(status="in_progress", **call))
        while after and not after.exists():
            await asyncio.sleep(0.02)
        if asks and not await self.ask(**call):
            return "It was not allowed."
        merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        child = await asyncio.create_subprocess_shell(command, stdin=subprocess.DEVNULL, **merged)
        output = (await child.communicate())[0].decode()
        status = "failed" if child.returncode else "completed"
        await self.send(schema.ToolCallProgress(status=status, raw_output=output, **call))
        return output

    async def ask(self, tool_call_id="other", **call):
        update = schema.ToolCallUpdate(tool_call_id=tool_call_id, **call)
        answer = await self.client.request_permission(
            session_id=self.session, tool_call=update, options=OPTIONS
        )
        return getattr(answer.outcome, "option_id", None) == "id-allow_once"

    async def say(self, text):
        content = schema.TextContentBlock(type="text", text=text)
        await self.send(schema.AgentMessageChunk(content=content))

    async def plan(self, **steps):
        entry = schema.PlanEntry
        entries = [entry(content=s, status=now, priority="low") for s, now in steps.items()]
        await self.send(schema.AgentPlanUpdate(entries=entries))

    async def warn(self, text):
        await self.send(schema.SessionUpdateNotice(severity="warning", title=text))

    async def write(self, line, times=1):
        os.write(1, f"{line * times}\n".encode())

    async def crash(self):
        print("Out of luck", file=sys.stderr, flush=True)
        os._exit(3)

    async def hang(self):
        await asyncio.Event().wait()

    async def send(self, update):
        await self.client.session_update(session_id=self.session, update=update)

    def remember(self, role, text):
        self.messages.append({"role": role, "content": text})
        self.file.write_text(json.dumps(self.messages))

    @property
    def file(self):
        return Path.home() / f"{self.session}.session"


asyncio.run(acp.run_agent(Agent()))
