"""Exchanges findings and running requests with the other servers that share a Redis.

`storage/fleet_board.py` describes the exchange. This module decides when to post and how long to
wait, and keeps the network, the encoding and the compression off the event loop.
"""

import asyncio
import zlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import DecodeError, msgpack

from ...storage.blocks import StoreError
from ...storage.fleet_board import (
    FORMAT_VERSION,
    FleetBoard,
    Member,
    Questions,
    ServerAnswer,
    Topic,
)
from ...storage.packing import pack
from ...tasks import Tasks, rerun_on_error
from ...tracing.finding_counts import FindingCount, FindingCounts
from ...tracing.schema import Document

T = TypeVar("T")

_CHECK_IN_SECS = 0.5
_REDIS_TIMEOUT_SECS = 1
# This leaves a member time to check in, and to wait for a worker whose model holds the GIL.
_ANSWER_SECS = 1.5
_POLL_SECS = 0.05
# Findings that have changed are posted this often without a question, so that they outlive a crash.
_POST_FINDINGS_SECS = 2
# A member that falls silent may be dead or only stuck, so answers point it out for this long.
_MISSED_SECS = 60


class Reply(NamedTuple, Generic[T]):
    """What one server said. If it is not `is_current`, this is the last that it posted."""

    id: str
    server: str
    body: T
    is_current: bool = True


class FleetSurvey(NamedTuple, Generic[T]):
    """The other servers' replies, and a sentence for each part of the fleet that is missing."""

    replies: list[Reply[T]]
    gaps: list[str]


def open_board(url: str, server: str) -> FleetBoard | None:
    """Return None if there is no usable URL. The trace store reports a malformed one."""
    if not url:
        return None
    from ...storage.redis_connection import RedisConnection  # It is slow to import.

    try:
        return FleetBoard(RedisConnection(url, _REDIS_TIMEOUT_SECS), server)
    except StoreError:
        return None


class Fleet:
    """This server's part in the exchange: it answers the others, and asks them."""

    def __init__(
        self,
        board: FleetBoard,
        counts: FindingCounts,
        describe_running: Callable[[int], Awaitable[Document]],
    ) -> None:
        self.id = board.id
        self._board = board
        self._counts = counts
        self._describe_running = describe_running
        # Posting has its own thread, so that a burst of questions cannot make this server silent.
        self._poster = ThreadPoolExecutor(1, "clearspan-fleet-post")
        self._askers = ThreadPoolExecutor(2, "clearspan-fleet-ask")
        self._tasks = Tasks()
        self._problem = ""  # This says why the last check-in failed.
        self._posted_revision = -1
        self._posted_at = 0.0

    def start(self) -> None:
        self._tasks.spawn(rerun_on_error(self._keep_answering))

    async def findings(self) -> FleetSurvey[list[FindingCount]]:
        return await self._survey("findings", list[FindingCount])

    async def running(self, limit: int) -> FleetSurvey[Document]:
        return await self._survey("running", Document, limit)

    async def close(self) -> None:
        """Post the last findings, and tell the fleet not to wait for this server."""
        await self._tasks.cancel()
        if not self._problem:
            with suppress(StoreError):
                await self._check_in({"findings": (0, self._counts.snapshot())}, leaving=True)
        self._poster.submit(self._board.close)
        self._poster.shutdown(wait=False)
        self._askers.shutdown(wait=False, cancel_futures=True)

    async def _keep_answering(self) -> None:
        while True:
            try:
                questions = await self._check_in({})
                self._problem = ""
                await self._answer(questions)
            except StoreError as error:  # The trace store reports an outage as a finding.
                self._problem = str(error)
            await asyncio.sleep(_CHECK_IN_SECS)

    async def _answer(self, questions: Questions) -> None:
        if questions.running_ticket:
            running = await self._describe_running(questions.running_limit)
            await self._check_in({"running": (questions.running_ticket, running)})
        revision = self._counts.revision
        is_due = monotonic() - self._posted_at >= _POST_FINDINGS_SECS
        has_news = is_due and revision != self._posted_revision
        if questions.findings_ticket or has_news or not questions.has_findings:
            await self._check_in({"findings": (questions.findings_ticket, self._counts.snapshot())})
            self._posted_revision, self._posted_at = revision, monotonic()

    async def _check_in(
        self, answers: dict[Topic, tuple[int, object]], *, leaving: bool = False
    ) -> Questions:
        def post() -> Questions:
            encoded = {
                topic: ServerAnswer(ticket, pack(msgpack.encode(body)))
                for topic, (ticket, body) in answers.items()
            }
            return self._board.check_in(encoded, leaving=leaving)

        return await asyncio.get_running_loop().run_in_executor(self._poster, post)

    async def _survey(self, topic: Topic, kind: Any, limit: int = 0) -> FleetSurvey[Any]:
        problem = self._problem
        try:
            if not problem:
                members = await self._on_thread(self._board.ask, topic, limit)
                late = await self._wait_for(topic, [member for member in members if member.ticket])
                return await self._on_thread(self._collect, topic, kind, members, late)
        except StoreError as error:
            problem = str(error)
        return FleetSurvey([], [f"Redis cannot be read: {problem}"])

    async def _wait_for(self, topic: Topic, waiting: list[Member]) -> list[Member]:
        """Wait for these members to answer, and return those that did not in time."""
        deadline = monotonic() + _ANSWER_SECS
        while waiting and monotonic() < deadline:
            await asyncio.sleep(_POLL_SECS)
            waiting = await self._on_thread(self._board.still_to_answer, topic, waiting)
        return waiting

    def _collect(
        self, topic: Topic, kind: Any, members: list[Member], late: list[Member]
    ) -> FleetSurvey[Any]:
        current = [member for member in members if member.ticket and member not in late]
        # A server that has restarted starts afresh, as it does without Redis.
        replaced = {self._board.server, *(member.server for member in current)}
        absent = [m for m in members if m not in current and m.server not in replaced]
        gaps = [gap for member in absent if (gap := _gap_left_by(member))]
        # Findings stay true after their server has gone, but its running requests do not.
        former = [m for m in absent if m.format == FORMAT_VERSION and topic == "findings"]
        replies, readable = [], [*current, *former]
        for member, packed in zip(readable, self._board.read(topic, readable), strict=True):
            try:
                if packed:
                    body = msgpack.decode(zlib.decompress(packed), type=kind)
                    replies.append(Reply(member.id, member.server, body, member in current))
            except (zlib.error, DecodeError):
                gaps.append(f"the answer of server {member.server} cannot be read")
        return FleetSurvey(replies, list(dict.fromkeys(gaps)))

    async def _on_thread(self, work: Callable[..., T], *arguments: object) -> T:
        # The socket's time-out covers neither a name lookup nor the wait for a free thread.
        future = asyncio.get_running_loop().run_in_executor(self._askers, work, *arguments)
        try:
            return await asyncio.wait_for(future, 2 * _REDIS_TIMEOUT_SECS)
        except TimeoutError:
            raise StoreError("it did not answer in time") from None


def _gap_left_by(member: Member) -> str:
    """Say why a member's answer is missing, or return "" if none is to be expected."""
    if member.has_left or member.silent_secs > _MISSED_SECS:
        return ""
    if member.format != FORMAT_VERSION:
        return f"server {member.server} runs a release that uses format {member.format} in Redis"
    return f"server {member.server} does not answer"
