"""The light traffic that keeps the demo's console alive, and gives it a heavy client to find.

Each user sends a request, waits for its answer, pauses for a random time, and starts again. So no
queue can grow without bound, however slow the machine is. The models sleep and do not compute,
which keeps the cost low.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http.client import HTTPException
from random import Random
from typing import NamedTuple

import grpc

from ..tasks import Tasks
from .client import DemoClient

# The diagnosis takes failures for a cause from 1 request in 200, so these stay well below that.
_FAULT_EVERY = 450
_MOODS = ("good", "great", "bad", "awful")
_NOUNS = ("plot", "cast", "music", "ending", "pace", "dialogue", "photography", "script")
_GREETINGS = ("hello", "dear", "world", "friend")

Action = Callable[[DemoClient, Random], Awaitable[object]]


class DemoUser(NamedTuple):
    """Someone who does one thing again and again, under a client's name."""

    client: str
    action: Action
    mean_pause_secs: float


def start_traffic(client: DemoClient, tasks: Tasks) -> None:
    """Start the users, who go on until `tasks` is cancelled."""
    for seed, user in enumerate(_USERS):
        tasks.spawn(_keep_sending(user, client.named(user.client), Random(seed)))


async def _keep_sending(user: DemoUser, client: DemoClient, random: Random) -> None:
    while True:
        await asyncio.sleep(random.expovariate(1 / user.mean_pause_secs))
        # A request that times out, as after a laptop has slept, must not end the traffic.
        with suppress(OSError, HTTPException, grpc.RpcError):
            await user.action(client, random)


def _review(random: Random, phrases: int) -> str:
    return ", ".join(f"{random.choice(_MOODS)} {random.choice(_NOUNS)}" for _ in range(phrases))


def _short_review(random: Random) -> str:
    return _review(random, random.randint(1, 12))


def _is_fault_due(client: DemoClient, model: str) -> bool:
    return client.sent[model] % _FAULT_EVERY == _FAULT_EVERY - 1


async def _search(client: DemoClient, random: Random) -> None:
    await client.grpc("search", TEXT=_short_review(random))


async def _judge_mood(client: DemoClient, random: Random) -> None:
    is_faulty = _is_fault_due(client, "sentiment")
    await client.grpc("sentiment", TEXT="it is a film" if is_faulty else _short_review(random))


async def _moderate(client: DemoClient, random: Random) -> None:
    is_faulty = _is_fault_due(client, "moderator")
    await client.http("moderator", TEXT="" if is_faulty else _short_review(random))


async def _subtitle(client: DemoClient, random: Random) -> None:
    words = random.choices(_GREETINGS, k=random.randint(2, 4))
    words += ["moon"] if _is_fault_due(client, "subtitles") else []
    await client.stream("subtitles", [{"SPEAKER": "Ana", "TEXT": " ".join(words)}])


async def _embed_page(client: DemoClient, random: Random) -> None:
    """Send a page's reviews all at once, so that they form batches of many sizes."""
    texts = [_short_review(random) for _ in range(random.choice((1, 1, 2, 3, 4, 6, 9)))]
    await asyncio.gather(*(client.grpc("embedder", TEXT=text) for text in texts))


async def _listen(client: DemoClient, random: Random) -> None:
    await client.stream("narrator", [{"TEXT": _review(random, random.randint(8, 16))}])


async def _check_review(client: DemoClient, random: Random) -> None:
    await client.grpc("spell_checker", TEXT=_short_review(random))


async def _check_archive(client: DemoClient, random: Random) -> None:
    """Send hundreds of reviews as one text, behind which the model's other clients wait."""
    await client.grpc("spell_checker", TEXT=_review(random, 25) * random.randint(60, 100))


_USERS = (
    DemoUser("web", _search, 0.4),
    DemoUser("mobile", _search, 0.6),
    DemoUser("web", _judge_mood, 0.8),
    DemoUser("analytics", _judge_mood, 1.2),
    DemoUser("mobile", _moderate, 1.2),
    DemoUser("mobile", _subtitle, 3.0),
    DemoUser("analytics", _embed_page, 1.8),
    DemoUser("mobile", _listen, 3.0),
    DemoUser("web", _check_review, 0.7),
    DemoUser("mobile", _check_review, 1.0),
    DemoUser("support", _check_review, 1.5),
    DemoUser("archive-import", _check_archive, 0.1),
)
