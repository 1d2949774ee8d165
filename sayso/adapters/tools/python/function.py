"""Wraps a `@sayso.tool` function as a tool. Its signature provides the schema and validation."""

import asyncio
import concurrent.futures
import inspect
import re
import threading
import typing
from collections.abc import Callable
from functools import partial
from typing import Any

import pydantic
import pydantic_core

from sayso.runtime.ports.tool import CallInfo, Result, ToolContext, ToolError
from sayso.runtime.tools.decorator import MARK, Declared
from sayso.runtime.tools.typed import Arguments, TypedTool


class FunctionTool(TypedTool[Arguments]):
    added = True

    def __init__(self, function: Callable[..., Any]) -> None:
        """Raises an exception that says why, if the function cannot be a tool."""
        declared: Declared = getattr(function, MARK)
        if not re.fullmatch(r"[A-Za-z_][\w-]{0,63}", declared.name, re.ASCII):
            raise ValueError("a tool's name is up to 64 ASCII letters, digits, _ and -")
        if not (description := inspect.getdoc(function)):
            raise ValueError("give it a docstring, which tells the model what it is for")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ValueError("a tool returns its result, and cannot yield")
        self._function = function
        self._contexts, fields = _parameters(function)
        super().__init__(
            declared.name,
            description,
            pydantic.create_model(declared.name, __base__=Arguments, **fields),
            read_only=declared.read_only,
            repeatable=declared.repeatable,
        )
        self.timeout, self.tenants = declared.timeout, declared.tenants
        self.needs_caller = bool(self._contexts)
        self.workspace_use = "reads" if self._contexts else "none"

    def inspect(self, arguments: Arguments, context: ToolContext) -> CallInfo:
        return CallInfo(arguments.model_dump(mode="json", by_alias=True, fallback=str))

    async def call(self, arguments: Arguments, context: ToolContext) -> str | Result:
        given = {name.removeprefix("arg_"): value for name, value in arguments}
        bound = partial(self._function, **given, **dict.fromkeys(self._contexts, context))
        try:
            value = bound() if inspect.iscoroutinefunction(bound) else await _in_thread(bound)
            value = await value if inspect.isawaitable(value) else value
        except SystemExit as exit:  # Left uncaught, this would end the gateway.
            raise ToolError(f"The tool exited with {exit.code!r}.") from None
        if isinstance(value, str | Result):
            return value
        return "Done." if value is None else pydantic_core.to_json(value, fallback=str).decode()


def _parameters(function: Callable[..., Any]) -> tuple[list[str], dict[str, Any]]:
    """Return the parameters that take the context, and pydantic fields for the others."""
    hints = typing.get_type_hints(function, include_extras=True)
    contexts, fields = [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ValueError(f"each argument must be passed by its name, and {name} cannot be")
        if name not in hints:
            raise ValueError(f"give the argument {name} a type")
        if hints[name] is ToolContext:
            contexts.append(name)
            continue
        default = ... if parameter.default is parameter.empty else parameter.default
        # The prefix stops names such as `schema` or `copy` from clashing with pydantic's own.
        fields[f"arg_{name}"] = typing.Annotated[hints[name], pydantic.Field(alias=name)], default
    return contexts, fields


async def _in_thread(call: Callable[[], Any]) -> Any:
    """Run a function in its own daemon thread, so that a hang blocks no pool and no shutdown."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except StopIteration as error:  # An asyncio future cannot carry StopIteration.
                future.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=work, name="python-tool", daemon=True).start()
    return await asyncio.wrap_future(future)
