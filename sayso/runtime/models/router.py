"""Ask a model: fit the request, retry what may pass, then try the fallback."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from sayso.runtime.core import clock
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.i18n import Text, sentences
from sayso.runtime.core.values import Message, Usage, well_formed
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
MAX_STATED_WAIT = 30  # Asked to wait longer, we go to the fallback or tell the user.
MAX_SHRINKS = 4
MIN_WINDOW = 1024


class _Tap:
    """Keeps what a listener hears, in case the reply is cut off before it is counted."""

    def __init__(self, listener: Listener) -> None:
        self.heard: list[str] = []
        self._listener = listener

    def write(self, delta: str) -> None:
        self.heard.append(delta)
        self._listener.write(delta)

    def think(self, delta: str) -> None:
        self.heard.append(delta)
        self._listener.think(delta)

    def restart(self) -> None:
        self.heard.clear()
        self._listener.restart()

    @property
    def reply(self) -> Message:
        return Message("assistant", well_formed("".join(self.heard)))


class Silent:
    """Hears the replies to side requests, which nobody watches."""

    def write(self, delta: str) -> None: ...

    def think(self, delta: str) -> None: ...

    def restart(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Price:
    """For a million tokens."""

    input: float
    output: float
    cached: float
    cache_write: float
    above: int = 0  # In a tier: the size of prompt above which it applies, to all tokens.
    tiers: tuple["Price", ...] = ()  # Higher prices for long prompts, smallest first.

    def cost(self, usage: Usage) -> float:
        prompt = usage.prompt_tokens
        rates = next((tier for tier in reversed(self.tiers) if prompt > tier.above), self)
        cached = min(usage.cached_tokens, prompt)
        written = min(usage.cache_write_tokens, prompt - cached)
        total = (prompt - cached - written) * rates.input + usage.completion_tokens * rates.output
        return (total + cached * rates.cached + written * rates.cache_write) / 1e6


@dataclass(frozen=True, slots=True)
class Facts:
    """What a model's settings, its server and the price catalog say about it."""

    context_tokens: int
    price: Price | None


# Its argument says whether a request is about to be sent, so that the model may be loaded.
FindFacts = Callable[[bool], Awaitable[Facts]]


@dataclass(frozen=True, slots=True)
class Attempt:
    """One request to one model, and how it ended."""

    model: str  # Its entry in the settings.
    window: int
    started_at: float
    ended_at: float = field(default_factory=clock.now)
    usage: Usage = field(default_factory=Usage)
    sent: bytes = b""
    error: str | None = None
    first_word_at: float | None = None  # Of a reply that a person could watch.


Note = Callable[[Attempt], object]


class Models:
    def __init__(
        self,
        models: Mapping[str, Model],
        fallbacks: Mapping[str, str] | None = None,
        prices: Mapping[str, Price] | None = None,
        finders: Mapping[str, FindFacts] | None = None,
        adaptations: Mapping[str, Adaptations] | None = None,
    ) -> None:
        self.by_name, self.prices = models, dict(prices or {})
        self.fallbacks = fallbacks or {}
        self.default = DEFAULT  # The entry that answers where none is named.
        self._finders = finders or {}
        self._adaptations = {name: Adaptations() for name in models} | dict(adaptations or {})
        self._store: Store | None = None

    async def recall(self, store: Store) -> None:
        """Load the stored lessons, and store new ones from now on."""

        def stored(tx: Tx) -> dict[str, str | None]:
            return {name: get_preference(tx, f"lessons/{name}") for name in self._adaptations}

        for name, dumped in (await store.read(stored)).items():
            self._adaptations[name].load(dumped)
        self._store = store

    async def find_facts(self, name: str, *, load: bool) -> None:
        """Bring the model's window and price up to date."""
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
            except StoreUnavailable:  # The run reports that. The next reply saves the lessons.
                adaptations.unsaved = True

    async def ask(
        self, name: str | None, build: Callable[[int], Request], listener: Listener, note: Note
    ) -> Completion:
        """`build` makes a request of at most so many tokens, and `note` hears of each try."""
        failures = []
        for entry in self._chain(name or self.default):
            try:
                return await self._insist(entry, build, listener, note)
            except ModelError as error:
                log.warning("Model %r failed: %s", entry, error)
                failures.append(str(error))
        raise ModelError(sentences(*failures))

    def window(self, name: str | None) -> int:
        """How many tokens a request may hold, which leaves room for the reply."""
        [entry, *_] = self._chain(name or self.default)
        size = self.by_name[entry].context_tokens
        stated, learned = self._adaptations[entry].get("window") or (None, 0)
        return int(learned) if stated == size else size - min(16_384, size // 4)

    def cost(self, name: str | None, usage: Usage) -> float:
        price = self.prices.get(name or self.default)
        return price.cost(usage) if price else 0

    def _priced(self, name: str, request: Request, completion: Completion) -> Completion:
        """A server that counts nothing is not free of budgets: its tokens are estimated."""
        usage = completion.usage
        if not usage.total:
            reply = Request([completion.message])
            usage = Usage(projection.tokens(request), projection.tokens(reply))
        if name in self.prices:
            usage = replace(usage, cost=self.cost(name, usage))
        return completion if usage is completion.usage else replace(completion, usage=usage)

    def _chain(self, name: str) -> Iterator[str]:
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

    async def _insist(
        self, name: str, build: Callable[[int], Request], listener: Listener, note: Note
    ) -> Completion:
        waits, shrinks = list(RETRY_WAITS), 0
        await self.find_facts(name, load=True)
        window = self.window(name)
        while True:
            request = build(window)
            try:
                completion = await self._try(name, window, request, listener, note)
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

    async def _try(
        self, name: str, window: int, request: Request, listener: Listener, note: Note
    ) -> Completion:
        listener.restart()
        began, tap = clock.now(), _Tap(listener)
        try:
            completion = await self.by_name[name].complete(request, tap)
        except (ModelError, asyncio.CancelledError) as error:
            usage = error.usage if isinstance(error, ModelError) else Usage()
            if not isinstance(error, ModelError) or error.billed or tap.heard or usage.total:
                usage = self._priced(name, request, Completion(tap.reply, usage)).usage
            note(Attempt(name, window, began, usage=usage, error=str(error) or "It was stopped."))
            raise
        completion = self._priced(name, request, _well_formed(completion))
        note(Attempt(name, window, began, usage=completion.usage, sent=completion.sent))
        return completion


def _well_formed(completion: Completion) -> Completion:
    """A server may cut an emoji in two between deltas, and the halves cannot be stored."""
    message = completion.message
    if message.content.isascii() and not message.extras:
        return completion
    extras = json.loads(well_formed(json.dumps(message.extras, ensure_ascii=False)))
    whole = replace(message, content=well_formed(message.content), extras=extras)
    return replace(completion, message=whole)
