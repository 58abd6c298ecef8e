"""The place in Redis where a fleet's servers ask one another for their findings and requests.

Describing the running requests interrupts the workers, so a server does it only when asked. Each
server process is a *member*, with a hash of its own, and checks in a few times a second. To ask,
a server raises the counter `asked:TOPIC` in every live member's hash. A member sees that when it
checks in, and posts its answer with the counter's value as `answered:TOPIC`.

Times are read from Redis's clock, so the servers' clocks need not agree. Every key expires. The
fields `format`, `server` and `left`, and the sorted set of members, must keep their meaning in
later formats, so that a member of another format is reported and not overlooked.
"""

import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:  # The Redis client is slow to import.
    from .redis_connection import RedisConnection

FORMAT_VERSION = 1
PREFIX = "{clearspan:fleet}"
# A member that has not checked in for this long is not asked.
LIVE_SECS = 3
# The last findings of a server that has stopped can be read for this long.
RETENTION_SECS = 15 * 60

Topic = Literal["findings", "running"]

_PRELUDE = f"""
local time = redis.call('TIME')
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)
local function key_of(id) return '{PREFIX}:member:' .. id end
local function counter(key, field) return tonumber(redis.call('HGET', key, field) or 0) end
local function unanswered(key, topic)
  local asked = counter(key, 'asked:' .. topic)
  return asked > counter(key, 'answered:' .. topic) and asked or 0
end
"""
# This script takes a member's ID, and then the fields to set in its hash, each with its value.
_CHECK_IN = f"""{_PRELUDE}
local key = key_of(ARGV[1])
redis.call('HSET', key, unpack(ARGV, 2))
redis.call('EXPIRE', key, {RETENTION_SECS})
redis.call('ZADD', KEYS[1], now_ms, ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now_ms - {RETENTION_SECS * 1000})
redis.call('EXPIRE', KEYS[1], {RETENTION_SECS})
return {{unanswered(key, 'findings'), unanswered(key, 'running'), counter(key, 'limit:running'),
         redis.call('HEXISTS', key, 'findings')}}
"""
# This script takes the asker's ID, a topic and a limit. It returns a row for each other member.
_ASK = f"""{_PRELUDE}
local topic, rows = ARGV[2], {{}}
local members = redis.call('ZRANGE', KEYS[1], 0, -1, 'WITHSCORES')
for at = 1, #members, 2 do
  local id, silent_ms = members[at], now_ms - members[at + 1]
  local key, ticket = key_of(id), 0
  local server = redis.call('HGET', key, 'server')
  if server and id ~= ARGV[1] then
    local format, left = counter(key, 'format'), counter(key, 'left')
    if format == {FORMAT_VERSION} and left == 0 and silent_ms <= {LIVE_SECS * 1000} then
      -- One answer serves every question that is open, so it needs the highest of their limits.
      local limit = unanswered(key, topic) > 0 and counter(key, 'limit:' .. topic) or 0
      redis.call('HSET', key, 'limit:' .. topic, math.max(limit, ARGV[3] + 0))
      ticket = redis.call('HINCRBY', key, 'asked:' .. topic, 1)
    end
    rows[#rows + 1] = {{id, server, format, left, silent_ms, ticket}}
  end
end
return rows
"""
# This script takes a field and members' IDs, and returns that field of each member.
_READ = f"""{_PRELUDE}
local values = {{}}
for at = 2, #ARGV do values[at - 1] = redis.call('HGET', key_of(ARGV[at]), ARGV[1]) or '' end
return values
"""


class Member(NamedTuple):
    """Another server process of the fleet, as it was when a question was asked."""

    id: str
    server: str
    format: int
    has_left: bool  # This is true if it shut down in order.
    silent_secs: float
    ticket: int  # This is the number of the question, or 0 if the member was not asked.


class Questions(NamedTuple):
    """What the fleet wants from this member. A ticket of 0 means that nothing was asked."""

    findings_ticket: int
    running_ticket: int
    running_limit: int
    has_findings: bool  # This is false until they are posted, and after Redis has lost them.


class ServerAnswer(NamedTuple):
    """An encoded document. Its ticket is 0 if it is posted without having been asked for."""

    ticket: int
    body: bytes


class FleetBoard:
    """One member's access to the board. Its methods block, and raise `StoreError`."""

    def __init__(self, connection: "RedisConnection", server: str) -> None:
        # Names are not unique: a server that restarts keeps its name, and several may share a port.
        self.id = secrets.token_hex(8)
        self._connection = connection
        self.server = server

    def check_in(
        self, answers: Mapping[Topic, ServerAnswer] = {}, *, leaving: bool = False
    ) -> Questions:
        """Show that this member is alive, post its answers, and return the open questions."""
        fields: list[bytes | str | int] = ["format", FORMAT_VERSION, "server", self.server]
        if leaving:
            fields += ("left", 1)
        for topic, answer in answers.items():
            fields += (topic, answer.body)
            if answer.ticket:
                fields += (f"answered:{topic}", answer.ticket)
        findings, running, limit, has_findings = self._run(_CHECK_IN, self.id, *fields)
        return Questions(findings, running, limit, bool(has_findings))

    def ask(self, topic: Topic, limit: int = 0) -> list[Member]:
        """Put a question to the live members, and list all the others, live or not."""
        rows = self._run(_ASK, self.id, topic, limit)
        return [
            Member(id.decode(), server.decode(), format, bool(left), silent_ms / 1000, ticket)
            for id, server, format, left, silent_ms, ticket in rows
        ]

    def still_to_answer(self, topic: Topic, members: list[Member]) -> list[Member]:
        tickets = self._run(_READ, f"answered:{topic}", *(member.id for member in members))
        pairs = zip(members, tickets, strict=True)
        return [member for member, ticket in pairs if int(ticket or 0) < member.ticket]

    def read(self, topic: Topic, members: list[Member]) -> list[bytes]:
        """Return each member's latest answer, which is empty if it has posted none."""
        return list(self._run(_READ, topic, *(member.id for member in members)))

    def close(self) -> None:
        self._connection.close()

    def _run(self, script: str, *arguments: bytes | str | int) -> Any:
        return self._connection.run(script, [f"{PREFIX}:members"], arguments)
