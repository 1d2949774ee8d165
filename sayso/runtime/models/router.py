"""`Models` sends a request to a model, retries transient errors, and then tries the fallback."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from sayso.runtime.core import clock
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.i18n import Text, sentences
from sayso.runtime.core.values import Message, Usage, fix_surrogates
from sayso.runtime.models import projection
from sayso.runtime.models.adaptations import DAY, Adaptations
from sayso.runtime.ports.model import (
    Completion,
    ContextOverflow,
    Listener,
    Model,
    ModelError,
    Request,
)
from sayso.runtime.ports.store import Store, Tx, get_preference, put_preference

log = logging.getLogger(__name__)

DEFAULT = "default"
RETRY_WAITS = (0.5, 2.0)
MAX_STATED_WAIT = 30  # Seconds. If a server asks for a longer wait, the model counts as failed.
MAX_SHRINKS = 4
MIN_WINDOW = 1024
# What a cached token counts for in the token budgets, if no lower price is known for it.
CACHED_SHARE = 0.1


class _RecordingListener:
    """A `Listener` that keeps a copy of the reply, to estimate the usage of one that is cut off."""

    def __init__(self, listener: Listener) -> None:
        self.received: list[str] = []
        self._listener = listener

    def write(self, delta: str) -> None:
        self.received.append(delta)
        self._listener.write(delta)

    def think(self, delta: str) -> None:
        self.received.append(delta)
        self._listener.think(delta)

    def restart(self) -> None:
        self.received.clear()
        self._listener.restart()

    @property
    def reply(self) -> Message:
        return Message("assistant", fix_surrogates("".join(self.received)))


class Silent:
    """A `Listener` that discards the reply, for requests that nobody watches."""

    def write(self, delta: str) -> None: ...

    def think(self, delta: str) -> None: ...

    def restart(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Price:
    """A model's prices per million tokens."""

    input: float
    output: float
    cached: float
    cache_write: float
    above: int = 0  # For a tier: it applies to all tokens once the prompt is longer than this.
    tiers: tuple["Price", ...] = ()  # Higher prices for long prompts, smallest first.

    def cost(self, usage: Usage) -> float:
        prompt = usage.prompt_tokens
        rates = next((tier for tier in reversed(self.tiers) if prompt > tier.above), self)
        cached = min(usage.cached_tokens, prompt)
        written = min(usage.cache_write_tokens, prompt - cached)
        total = (prompt - cached - written) * rates.input + usage.completion_tokens * rates.output
        return (total + cached * rates.cached + written * rates.cache_write) / 1e6


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """A model's window and price, from its settings, its server or the price catalog."""

    context_tokens: int
    price: Price | None


# Looks up a model's facts. If the argument is True, a request is about to be sent, so the server
# may be made to load the model.
FindFacts = Callable[[bool], Awaitable[ModelFacts]]


@dataclass(frozen=True, slots=True)
class Attempt:
    """One request to one model, and how it ended."""

    model: str  # The model's name in the settings.
    window: int
    started_at: float
    ended_at: float = field(default_factory=clock.now)
    usage: Usage = field(default_factory=Usage)
    sent: bytes = b""
    error: str | None = None
    first_word_at: float | None = None  # Set only for a reply that was streamed to a person.


AttemptCallback = Callable[[Attempt], object]


class Models:
    """The models in the settings, by name, with their fallbacks, prices and adaptations."""

    def __init__(
        self,
        models: Mapping[str, Model],
        fallbacks: Mapping[str, str] | None = None,
        prices: Mapping[str, Price] | None = None,
        finders: Mapping[str, FindFacts] | None = None,
        adaptations: Mapping[str, Adaptations] | None = None,
        providers: Mapping[str, str] | None = None,
    ) -> None:
        self.providers = providers or {}  # Each model's provider, as traces name it.
        self.by_name, self.prices = models, dict(prices or {})
        self.fallbacks = fallbacks or {}
        self.default = DEFAULT  # The model that answers when none is named.
        self._finders = finders or {}
        self._adaptations = {name: Adaptations() for name in models} | dict(adaptations or {})
        self._store: Store | None = None

    async def load_adaptations(self, store: Store) -> None:
        """Load the stored adaptations, and save new ones from now on."""

        def stored(tx: Tx) -> dict[str, str | None]:
            return {name: get_preference(tx, f"lessons/{name}") for name in self._adaptations}

        for name, dumped in (await store.read(stored)).items():
            self._adaptations[name].load(dumped)
        self._store = store

    async def find_facts(self, name: str, *, load: bool) -> None:
        """Update the model's context window and price."""
        if finder := self._finders.get(name):
            facts = await finder(load)
            self.by_name[name].context_tokens = facts.context_tokens
            if facts.price:
                self.prices[name] = facts.price

    async def _save_adaptations(self, name: str) -> None:
        if (adaptations := self._adaptations[name]).unsaved and self._store:
            dumped, adaptations.unsaved = adaptations.dump(), False
            try:
                await self._store.write(lambda tx: put_preference(tx, f"lessons/{name}", dumped))
            except StoreUnavailable:  # The run reports this. The next reply saves the adaptations.
                adaptations.unsaved = True

    async def ask(
        self,
        name: str | None,
        build: Callable[[int], Request],
        listener: Listener,
        on_attempt: AttemptCallback,
    ) -> Completion:
        """Get a reply from the model or one of its fallbacks. Raises `ModelError` if all fail.

        `build` returns a request of at most the given number of tokens. `on_attempt` is called
        after every attempt, whether or not it succeeded.
        """
        failures = []
        for entry in self._with_fallbacks(name or self.default):
            try:
                return await self._ask_with_retries(entry, build, listener, on_attempt)
            except ModelError as error:
                log.warning("Model %r failed: %s", entry, error)
                failures.append(str(error))
        raise ModelError(sentences(*failures))

    def window(self, name: str | None) -> int:
        """Return how many tokens a request may hold, leaving room for the reply."""
        [entry, *_] = self._with_fallbacks(name or self.default)
        size = self.by_name[entry].context_tokens
        stated, learned = self._adaptations[entry].get("window") or (None, 0)
        return int(learned) if stated == size else size - min(16_384, size // 4)

    def cost(self, name: str | None, usage: Usage) -> float:
        price = self.prices.get(name or self.default)
        return price.cost(usage) if price else 0

    def _with_cost(self, name: str, request: Request, completion: Completion) -> Completion:
        """Add the cost to a completion, and the discount for its cached tokens.

        If the server reported no usage, estimate it for the budgets.
        """
        usage = completion.usage
        if not usage.total:
            reply = Request([completion.message])
            usage = Usage(projection.tokens(request), projection.tokens(reply))
        usage = self.priced(name, usage)
        return completion if usage is completion.usage else replace(completion, usage=usage)

    def priced(self, name: str, usage: Usage) -> Usage:
        """Add the cost at this model's price, and the discount for the cached tokens."""
        if name in self.prices:
            usage = replace(usage, cost=self.cost(name, usage))
        if cached := min(usage.cached_tokens, usage.prompt_tokens):
            price = self.prices.get(name)
            share = CACHED_SHARE
            if price and price.cached < price.input:
                share = price.cached / price.input
            usage = replace(usage, discount=round(cached * (1 - share)))
        return usage

    def _with_fallbacks(self, name: str) -> Iterator[str]:
        """Yield this model's name, and then the names of its fallbacks."""
        if name not in self.by_name:
            raise ModelError(
                Text(
                    "No model is called {name}. There is: {choices}.",
                    name=repr(name),
                    choices=", ".join(self.by_name),
                )
            )
        tried: set[str | None] = {None}
        entry: str | None = name
        while entry is not None and entry not in tried:
            tried.add(entry)
            yield entry
            entry = self.fallbacks.get(entry)

    async def _ask_with_retries(
        self,
        name: str,
        build: Callable[[int], Request],
        listener: Listener,
        on_attempt: AttemptCallback,
    ) -> Completion:
        """Ask one model. Retry transient errors, and shrink a request that is too long."""
        waits, shrinks = list(RETRY_WAITS), 0
        await self.find_facts(name, load=True)
        window = self.window(name)
        while True:
            request = build(window)
            try:
                completion = await self._attempt(name, window, request, listener, on_attempt)
            except ContextOverflow:
                shrinks += 1
                window = min(window, projection.tokens(request)) * 2 // 3
                if shrinks > MAX_SHRINKS or window < MIN_WINDOW:
                    raise
            except ModelError as error:
                if not error.transient or not waits or (error.wait or 0) > MAX_STATED_WAIT:
                    raise
                if error.retries is not None and len(RETRY_WAITS) - len(waits) >= error.retries:
                    raise
                log.debug("Model %r is tried again after: %s", name, error)
                usual = waits.pop(0)
                await asyncio.sleep(usual if error.wait is None else error.wait)
                await self.find_facts(name, load=True)  # The server may have come up meanwhile.
                window = min(window, self.window(name))
            else:
                if shrinks:  # The real window is smaller than the stated one.
                    stated = self.by_name[name].context_tokens
                    self._adaptations[name].put("window", [stated, window], DAY)
                await self._save_adaptations(name)
                return completion

    async def _attempt(
        self,
        name: str,
        window: int,
        request: Request,
        listener: Listener,
        on_attempt: AttemptCallback,
    ) -> Completion:
        listener.restart()
        started_at, recorder = clock.now(), _RecordingListener(listener)
        try:
            completion = await self.by_name[name].complete(request, recorder)
        except (ModelError, asyncio.CancelledError) as error:
            usage = error.usage if isinstance(error, ModelError) else Usage()
            if (
                not isinstance(error, ModelError)
                or error.billed
                or recorder.received
                or usage.total
            ):
                usage = self._with_cost(name, request, Completion(recorder.reply, usage)).usage
            on_attempt(
                Attempt(
                    name, window, started_at, usage=usage, error=str(error) or "It was stopped."
                )
            )
            raise
        completion = self._with_cost(name, request, _fix_completion(completion))
        on_attempt(Attempt(name, window, started_at, usage=completion.usage, sent=completion.sent))
        return completion


def _fix_completion(completion: Completion) -> Completion:
    """Repair unpaired surrogates, which appear if a server splits an emoji between deltas."""
    message = completion.message
    if message.content.isascii() and not message.extras:
        return completion
    extras = json.loads(fix_surrogates(json.dumps(message.extras, ensure_ascii=False)))
    whole = replace(message, content=fix_surrogates(message.content), extras=extras)
    return replace(completion, message=whole)
