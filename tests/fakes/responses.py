"""A strict Responses API. It stores nothing, and checks the encrypted reasoning that comes back."""

import itertools
import json

from aiohttp import web

from tests.fakes.model import API_KEY, FakeModel, Reply

NEWEST, NOT_REASONING = "gpt-6.1-sol", "gpt-4.1"
FIELDS = set(
    "model input stream store include tools tool_choice parallel_tool_calls reasoning text "
    "max_output_tokens".split()
)


class Refused(Exception):
    def __init__(self, why, param=None, code=None, status=400):
        self.error, self.status = {"message": why, "param": param, "code": code}, status


def items(request, kind):
    return [item for item in request["input"] if item.get("type", "message") == kind]


class FakeResponses(FakeModel):
    """`script` is used up in turn; then the answer is "fine". Each reply begins with reasoning."""

    def __init__(self):
        super().__init__()
        self.script: list[Reply] = []
        self.refusals: list[str] = []
        self.issued: dict[str, str] = {}  # Encrypted reasoning, by its item's id.
        self.verified = True  # Whether the organization may have reasoning summaries.
        self._follows: dict[str, str] = {}  # The id of the item after each reasoning item.
        self._numbers = itertools.count()

    def _route(self, router):
        router.add_post("/v1/responses", self._answer)

    @property
    def settings(self):
        return super().settings | {"name": NEWEST, "api": "responses"}

    def _check_settings(self, request):
        for name in request.keys() - FIELDS:
            raise Refused(
                f"Unsupported parameter: '{name}' is not supported with this model.", name
            )
        reasoning = request.get("reasoning", {})
        if request["model"] == NOT_REASONING and reasoning:
            why = "Unsupported parameter: 'reasoning.effort' is not supported with this model."
            raise Refused(why, "reasoning.effort")
        if request["model"] == NOT_REASONING and request.get("include"):
            raise Refused("Encrypted content is not supported with this model.", "include")
        if reasoning.get("effort") == "none":
            why = "Unsupported value: 'none' is not supported with this model."
            raise Refused(why, "reasoning.effort")
        if "summary" in reasoning and not self.verified:
            why = "Your organization must be verified to generate reasoning summaries."
            raise Refused(why, "reasoning.summary")
        if "tool_choice" in request and "tools" not in request:
            raise Refused("'tool_choice' is only allowed when 'tools' are specified.")
        for number, tool in enumerate(request.get("tools", ())):
            if not tool.keys() >= {"name", "parameters", "strict"}:
                raise Refused(f"Missing required parameter in 'tools[{number}]'.")

    def _check_input(self, request):
        ids = [item.get("id") for item in request["input"]]
        for place, item in enumerate(request["input"]):
            if (id_ := ids[place]) and ids.count(id_) > 1:
                raise Refused(f"Duplicate item found with id {id_}.")
            if item.get("type") == "reasoning":
                if not item.get("encrypted_content"):
                    raise Refused(f"Item with id '{id_}' not found.", status=404)
                if item["encrypted_content"] != self.issued.get(id_):
                    why = "The encrypted content could not be verified."
                    raise Refused(why, code="invalid_encrypted_content")
                if ids[place + 1 : place + 2] != [self._follows[id_]] or "summary" not in item:
                    raise Refused(f"Item '{id_}' was provided without its required following item.")
            elif id_ in self._follows.values() and self._follows.get(ids[place - 1]) != id_:
                raise Refused(f"Item '{id_}' was provided without its required 'reasoning' item.")
        calls = [item["call_id"] for item in items(request, "function_call")]
        outputs = [item["call_id"] for item in items(request, "function_call_output")]
        if sorted(calls) != sorted(outputs) or len(set(calls)) < len(calls):
            raise Refused("No tool output found for function call.")

    async def _answer(self, http):
        self.requests.append(request := await http.json())
        assert http.headers["Authorization"] == f"Bearer {API_KEY}"
        if request.get("store") is not False:
            self.violations.append("the conversation would be stored")
        try:
            self._check_settings(request)
            self._check_input(request)
        except Refused as refused:
            self.refusals.append(refused.error["message"])
            return web.json_response({"error": refused.error}, status=refused.status)
        reply = self.script.pop(0) if self.script else Reply("fine")
        events = reply.raw if reply.raw is not None else self._events(request, reply)
        raw = [f"event: {e['type']}\ndata: {json.dumps(e)}\n\n".encode() for e in events]
        return await self._respond(http, Reply(raw=raw, pace=reply.pace))

    def _output(self, request, reply):
        output = []
        if reply.text:
            content = [{"type": "output_text", "text": reply.text}]
            phase = "commentary" if reply.calls else "final_answer"
            id_ = f"msg_{next(self._numbers)}"
            output.append({"type": "message", "id": id_, "phase": phase, "content": content})
        for name, arguments in reply.calls:
            number = next(self._numbers)
            call = {"type": "function_call", "id": f"fc_{number}", "call_id": f"call_{number}"}
            output.append(call | {"name": name, "arguments": json.dumps(arguments)})
        if request["model"] == NOT_REASONING:
            return output
        id_ = f"rs_{next(self._numbers)}"
        self.issued[id_], self._follows[id_] = f"sealed-{id_}", output and output[0]["id"]
        thought = {"type": "reasoning", "id": id_, "summary": []}
        return [thought | {"encrypted_content": self.issued[id_]}, *output]

    def _events(self, request, reply):
        for place, item in enumerate(output := self._output(request, reply)):
            at = {"output_index": place}
            begun = item | {"encrypted_content": "incomplete", "arguments": "", "content": []}
            yield at | {"type": "response.output_item.added", "item": begun}
            kind, whole = {
                "reasoning": ("reasoning_summary_text", "Hm."),
                "message": ("output_text", reply.text),
                "function_call": ("function_call_arguments", item.get("arguments")),
            }[item["type"]]
            for start in range(0, len(whole), 4):
                yield at | {"type": f"response.{kind}.delta", "delta": whole[start : start + 4]}
            yield at | {"type": "response.output_item.done", "item": item}
        details = {"cached_tokens": 600, "cache_write_tokens": 300}
        usage = {"input_tokens": 1000, "output_tokens": 50, "input_tokens_details": details}
        yield {"type": "response.completed", "response": {"output": output, "usage": usage}}
