"""Asks a platform who is in its groups, and stores the answers for `runtime.people.groups`.

No transaction may wait for a platform. So the answer is stored first, and the transaction that
counts a vote or accepts a message then reads it.
"""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Iterable
from functools import partial

from sayso.channels import dead_letters
from sayso.channels.caches import BoundedCache
from sayso.channels.port import Channel, ChannelError, Undeliverable
from sayso.runtime.approvals import grants
from sayso.runtime.chats import conversations
from sayso.runtime.core.values import DEFAULT_TENANT, as_written
from sayso.runtime.engine import Engine
from sayso.runtime.people import groups, identity
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs import decisions
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

LOOKUP_SECONDS = 2  # Slack wants a click's acknowledgement in three.
FRESH_SECONDS = 60  # An ordinary message may rely on an answer of this age.
REFRESH_SECONDS = 120
PAUSE_SECONDS = 0.5  # Between a refresh's questions about single people, to spare the rate limit.


class GroupLookup:
    """Keeps the stored members of one channel's groups up to date."""

    def __init__(self, engine: Engine, channel: Channel) -> None:
        self._engine, self._channel = engine, channel
        self.problems: dict[str, str] = {}  # By the group's name in the settings.
        self._unlisted: set[str] = set()  # The groups that must be asked about person by person.
        # When the latest stored answer was asked for, by group, or by group and person.
        self._asked_at: BoundedCache[float] = BoundedCache()
        self._requests: set[asyncio.Task[Collection[str] | None]] = set()

    @property
    def _roster(self) -> identity.Roster:
        return self._engine.config.people.roster(self._channel.name)

    @property
    def groups(self) -> frozenset[str]:
        return self._roster.platform_groups

    async def for_access(self, user: str, *, fresh: bool) -> bool:
        """Look up a person in the groups of `admins` and `allow`. Return whether that worked."""
        named = self._roster.admin_groups | self._roster.allowed_groups
        return await self._check(user, named, max_age=0 if fresh else FRESH_SECONDS)

    async def for_vote(self, user: str, decision_id: str | None = None) -> bool:
        """Look up a person in the groups that can matter to a request, or to any request.

        The earlier voters are looked up too, because their votes count only while they may vote.
        """
        if not self.groups:
            return True
        named, voted = await self._engine.read(partial(self._involved, decision_id))
        named |= self._roster.admin_groups | self._roster.allowed_groups
        checks = [self._check(user, named, max_age=0)]
        checks += [self._check(voter, named & self._unlisted, 0) for voter in voted - {user}]
        return (await asyncio.gather(*checks))[0]

    def _involved(self, decision_id: str | None, tx: Tx) -> tuple[set[str], set[str]]:
        open_requests = conversations.open_decisions(tx, decision_id)
        names = {name for decision in open_requests for name in decision.policy.names}
        prefix = f"{self._channel.name}:"
        voters = (vote.person_id for decision in open_requests for vote in decision.votes)
        return (
            self._platform_groups(names),
            {voter.removeprefix(prefix) for voter in voters if voter.startswith(prefix)},
        )

    async def run(self) -> None:
        """Look up every group from time to time, until cancelled.

        This finds a mistyped group, and ends the grants of people who have left theirs.
        """
        name = self._channel.name
        self._unlisted &= self.groups
        for unused in self.problems.keys() - set(map(as_written, self.groups)):
            del self.problems[unused]
        while self.groups:
            for group in self.groups:
                await self._look_up(group, None)
            for group in list(self._unlisted):
                known = partial(identity.users_in, channel=name, group_ids=[group])
                for user in await self._engine.read(known):
                    await asyncio.sleep(PAUSE_SECONDS)
                    await self._look_up(group, user)
            await asyncio.sleep(REFRESH_SECONDS)

    def _platform_groups(self, names: Iterable[str]) -> set[str]:
        """Return this platform's groups among the names, and inside the groups that they name."""
        ours = self._engine.config.people.groups
        return {inner for name in names for inner in ours.get(name, (name,))} & self.groups

    async def _check(self, user: str, names: Iterable[str], max_age: float) -> bool:
        oldest = time.monotonic() - max_age
        stale = [
            group
            for group in self._platform_groups(names)
            if self._asked_at.get(self._key(group, user), -math.inf) < oldest
        ]
        return all(await asyncio.gather(*(self._look_up(group, user) for group in stale)))

    def _key(self, group: str, user: str | None) -> str:
        return f"{group}/{user}" if user and group in self._unlisted else group

    async def _look_up(self, group: str, user: str | None) -> bool:
        """Ask about a group, or at least about one user in it. Return whether an answer came."""
        began, name = time.monotonic(), as_written(group)
        # The request is left to end by itself, because cancelling it can harm an SDK's connection.
        request = asyncio.create_task(self._ask(group, user), name=f"look up {name}")
        self._requests.add(request)
        request.add_done_callback(self._forget)
        users: Collection[str] | None
        try:
            users = await asyncio.wait_for(asyncio.shield(request), LOOKUP_SECONDS)
        except Exception as error:
            problem = dead_letters.describe(error) if str(error) else "no answer came in time"
            problem = self._engine.config.secrets.mask(problem)
            if self.problems.get(name) != problem:
                unexpected = not isinstance(error, ChannelError | TimeoutError)
                log.error("%s cannot be looked up: %s", name, problem, exc_info=unexpected)
            self.problems[name] = problem
            # A group that does not exist has no members. Any other failure may pass.
            users, has_answer = () if isinstance(error, Undeliverable) else None, False
        else:
            self.problems.pop(name, None)
            if users is None:
                return True
            has_answer = True
        key = self._key(group, user)
        if began >= self._asked_at.get(key, -math.inf):  # No later question has been answered.
            only = f"{self._channel.name}:{user}" if key != group else None
            self._asked_at[key] = began
            job = partial(self._store, group, users, only)
            await self._engine.write_with_retry(job, order_key=group)
        else:  # Wait until that answer has been written.
            await self._engine.write_with_retry(lambda work: None, order_key=group)
        return has_answer

    async def _ask(self, group: str, user: str | None) -> Collection[str] | None:
        """Return a group's users. For an unlisted one, return `user` if they are in it."""
        platform_id = as_written(group).partition(":")[2]
        if user is None or group not in self._unlisted:
            if (users := await self._channel.group_members(platform_id)) is not None:
                return users
            self._unlisted.add(group)
        if user is None:
            return None
        return [user] if await self._channel.is_in_group(platform_id, user) else []

    def _forget(self, request: asyncio.Task[Collection[str] | None]) -> None:
        self._requests.discard(request)
        if not request.cancelled():
            request.exception()  # Whoever waited for it has reported the failure or the timeout.

    def _store(
        self, group: str, users: Collection[str] | None, only: str | None, work: UnitOfWork
    ) -> None:
        if users is None:
            groups.mark_unconfirmed(work.tx, group, only)
        elif groups.store(work.tx, group, [f"{self._channel.name}:{u}" for u in users], only):
            grants.drop_lapsed(work, self._engine.guard)
            decisions.recount(work, DEFAULT_TENANT)
