"""The `@sayso.tool` decorator. It only marks a function, which can still be called directly."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar, overload

F = TypeVar("F", bound=Callable[..., Any])
MARK = "__sayso_tool__"


class Declared(NamedTuple):
    name: str
    read_only: bool
    repeatable: bool
    timeout: float
    tenants: frozenset[str] | None


@overload
def tool(function: F, /) -> F: ...


@overload
def tool(
    *,
    name: str | None = ...,
    read_only: bool = ...,
    repeatable: bool = ...,
    timeout: float = ...,
    tenants: Collection[str] | None = ...,
) -> Callable[[F], F]: ...


def tool(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    read_only: bool = False,
    repeatable: bool = False,
    timeout: float = 30,
    tenants: Collection[str] | None = ("default",),
) -> F | Callable[[F], F]:
    """Make a typed function a tool. Its docstring tells the model what it is for. This is public.

    A `read_only` tool runs without approval. A `repeatable` tool may be run again after a crash or
    a transient failure. `timeout` is in seconds. With `tenants=None`, every tenant may use it.
    """
    if not isinstance(read_only, bool) or not isinstance(repeatable, bool):
        raise TypeError("read_only and repeatable must be True or False")
    if not isinstance(timeout, int | float) or timeout <= 0:
        raise ValueError("timeout must be a number of seconds, above 0")
    if isinstance(tenants, str):
        tenants = [tenants]
    served = None if tenants is None else frozenset(tenants)

    def mark(function: F) -> F:
        if not callable(function):
            raise TypeError('@sayso.tool goes on a function. To name it, write name="…"')
        declared = Declared(name or function.__name__, read_only, repeatable, timeout, served)
        setattr(function, MARK, declared)
        return function

    return mark if function is None else mark(function)
