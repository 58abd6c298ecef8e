"""The history that a fleet shares, in Redis.

Each level has a sorted set of row IDs, scored by the row's last time in milliseconds. One hash has
each row's head, models, body and samples, and the total size. Scripts keep them in step.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec import msgpack

from ..blocks import newer_format
from ..redis_connection import RedisConnection
from .compaction import RESOLUTIONS
from .rows import FORMAT_VERSION, Head, Row, RowFilter, RowLevel
from .summaries import Series

PREFIX = "{clearspan:history}"
_KEYS = [f"{PREFIX}:format", f"{PREFIX}:rows", *(f"{PREFIX}:level:{level:d}" for level in RowLevel)]
_OVERHEAD_BYTES = 512  # Redis spends about this much on a row, beside its data.
_ROWS_PER_PAGE = 500
_NS_PER_MS = 10**6
_decode_head = msgpack.Decoder(Head).decode

# Each script returns a list, or the format's version if that is newer.
_PRELUDE = f"""
local version = tonumber(redis.call('GET', KEYS[1]) or 0)
if version > {FORMAT_VERSION} then return version end
local rows = KEYS[2]
local function ids_of(level) return KEYS[3 + level] end
"""
# This takes the cap, a number of rows to remove, the level and ID of each, and then the new rows.
_WRITE = f"""{_PRELUDE}
redis.call('SET', KEYS[1], {FORMAT_VERSION})
local function remove(level, id)
  local size = redis.call('HGET', rows, id .. ':size') or 0
  redis.call('ZREM', ids_of(level), id)
  redis.call('HDEL', rows, id .. ':head', id .. ':models', id .. ':body', id .. ':samples',
             id .. ':size')
  return redis.call('HINCRBY', rows, 'size', 0 - size)
end

local first_new = 3 + 2 * ARGV[2]
for at = 3, first_new - 1, 2 do
  if not redis.call('ZSCORE', ids_of(ARGV[at]), ARGV[at + 1]) then return {{}} end
end
for at = 3, first_new - 1, 2 do remove(ARGV[at], ARGV[at + 1]) end
for at = first_new, #ARGV, 7 do
  local level, id, last, head, models, body, samples = unpack(ARGV, at, at + 6)
  if redis.call('ZADD', ids_of(level), last, id) == 1 then
    local size = #head + #models + #body + #samples + {_OVERHEAD_BYTES}
    redis.call('HSET', rows, id .. ':head', head, id .. ':models', models, id .. ':body', body,
               id .. ':samples', samples, id .. ':size', size)
    redis.call('HINCRBY', rows, 'size', size)
  end
end

local size = tonumber(redis.call('HGET', rows, 'size') or 0)
while size > ARGV[1] + 0 do
  local oldest = nil
  for level = 0, {len(RowLevel) - 1} do
    local first = redis.call('ZRANGE', ids_of(level), 0, 0, 'WITHSCORES')
    if first[1] and (not oldest or first[2] + 0 < oldest.last) then
      oldest = {{level = level, id = first[1], last = first[2] + 0}}
    end
  end
  -- Under a maxmemory policy, Redis may have evicted the sets and left the hash.
  if not oldest then redis.call('UNLINK', rows) break end
  size = remove(oldest.level, oldest.id)
end
return {{}}
"""
# This takes a level, the bounds of a page, a label and whether to give samples. It returns the
# page's last time if more may follow, and then each match. No page ends among rows of equal times.
_READ = f"""{_PRELUDE}
local ids, from, to = ids_of(ARGV[1]), ARGV[2], ARGV[3]
local last = redis.call('ZRANGEBYSCORE', ids, from, to, 'WITHSCORES', 'LIMIT', {_ROWS_PER_PAGE}, 1)
local found = {{last[2] or ''}}
for _, id in ipairs(redis.call('ZRANGEBYSCORE', ids, from, last[2] or to)) do
  local models = redis.call('HGET', rows, id .. ':models')
  if not models then
    redis.call('ZREM', ids, id)
  elseif models:find(ARGV[4], 1, true) then
    found[#found + 1] = redis.call('HGET', rows, id .. ':head')
    found[#found + 1] = redis.call('HGET', rows, id .. ':body')
    found[#found + 1] = ARGV[5] == '1' and redis.call('HGET', rows, id .. ':samples') or ''
  end
end
return found
"""
# A row that began within an interval has ended by its period's length, and this much, after it.
_OVERHANG_NS = 120 * 10**9
_PERIODS_NS = {resolution.level: resolution.period_ns for resolution in RESOLUTIONS}


class RedisHistory:
    """A `HistoryStore` in Redis. It connects on demand."""

    def __init__(self, url: str, max_bytes: int = 0) -> None:
        self._connection = RedisConnection(url)
        self._max_data_bytes = max_bytes * 3 // 4  # Redis's allocator rounds sizes up.

    def read(self, wanted: RowFilter) -> list[Row]:
        # A row that is merged meanwhile moves to a later level, so this order cannot miss it.
        rows = [row for level in sorted(wanted.levels) for row in self._read_level(level, wanted)]
        return _without_merged(rows)

    def write(self, rows: Sequence[Row], replacing: Sequence[Head] = ()) -> None:
        arguments: list[Any] = [self._max_data_bytes, len(replacing)]
        for head in replacing:
            arguments += (int(head.level), head.id)
        for row in rows:
            head = row.head
            arguments += (int(head.level), head.id, head.last_ns // _NS_PER_MS)
            arguments += (msgpack.encode(head), head.models, row.body, row.samples)
        self._run(_WRITE, arguments)

    def close(self) -> None:
        self._connection.close()

    def _read_level(self, level: RowLevel, wanted: RowFilter) -> list[Row]:
        rows: list[Row] = []
        after = b"%d" % (wanted.since_ns // _NS_PER_MS)
        latest_end_ns = wanted.until_ns + _PERIODS_NS.get(level, 0) + _OVERHANG_NS
        tests = (latest_end_ns // _NS_PER_MS, wanted.label)
        while len(rows) < wanted.limit:
            last, *found = self._run(_READ, [int(level), after, *tests, int(wanted.with_samples)])
            page = map(Row, map(_decode_head, found[::3]), found[1::3], found[2::3])
            rows += [row for row in page if wanted.admits(row.head)]
            if not last:
                break
            after = b"(" + last
        return rows[: wanted.limit]

    def _run(self, script: str, arguments: list[Any]) -> list[Any]:
        reply = self._connection.run(script, _KEYS, arguments)
        if isinstance(reply, int):
            raise newer_format(reply, FORMAT_VERSION)
        return list(reply)


def _without_merged(rows: list[Row]) -> list[Row]:
    """Leave out the rows that were merged into another one while the levels were being read."""
    ends: dict[tuple[Series, RowLevel], int] = defaultdict(int)
    for row in rows:
        head = row.head
        ends[head.series, head.level] = max(ends[head.series, head.level], head.last_ns)

    def is_merged(head: Head) -> bool:
        coarser = range(head.level + 1, RowLevel.CHANGE)
        return any(head.last_ns <= ends.get((head.series, RowLevel(up)), 0) for up in coarser)

    return [row for row in rows if not is_merged(row.head)]
