"""The trace store that a fleet shares, in Redis.

Each tier has a sorted set of heads, in the order of their text, and a hash of bodies. Scripts keep
the two in step whatever the number of writers. Times are in microseconds, which Lua's numbers hold.

Heads sort by time, but blocks are dropped in the order of their ids, because clocks step and
differ between servers. So the hash also has `ID:last`, the time that leads to a block's head, and
`oldest`, the lowest id. Earlier releases do not write those, so they are rebuilt when missing.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ..tracing.records import Record
from .blocks import (
    BLOCKS_PER_PAGE,
    FORMAT_VERSION,
    RECORDS_PER_BLOCK,
    Block,
    BlockFilter,
    Hit,
    Tier,
    latest_first,
    max_joined_bytes,
    newer_format,
    tier_floor,
)
from .packing import pack, unpack
from .redis_connection import RedisConnection

PREFIX = "{clearspan:traces}"
_KEYS = [f"{PREFIX}:format"] + [f"{PREFIX}:{t:d}:{p}" for t in Tier for p in ("heads", "bodies")]
_OVERHEAD_BYTES = 512  # Redis spends about this much on a block, beside its data.

# Each script returns a list, or the format's version if that is newer.
_PRELUDE = f"""
local version = tonumber(redis.call('GET', KEYS[1]) or 0)
if version > {FORMAT_VERSION} then return version end
local function keys_of(tier) return KEYS[2 + 2 * tier], KEYS[3 + 2 * tier] end
local function parse(text)
  local last, id, count, size, first, longest, labels =
    text:match('^(%d+) (%d+) (%d+) (%d+) (%d+) (%d+) (.*)$')
  return {{last = last + 0, id = id, count = count + 0, size = size + 0, first = first + 0,
           longest = longest + 0, labels = labels}}
end
"""
_APPEND = f"""{_PRELUDE}
local max_bytes, floor, max_joined = ARGV[1] + 0, ARGV[2] + 0, ARGV[3] + 0
redis.call('SET', KEYS[1], {FORMAT_VERSION})
local sizes, dropped = {{}}, 0
for tier = 0, 2 do
  local heads, bodies = keys_of(tier)
  -- Under a maxmemory policy, Redis may have evicted one of the two.
  if redis.call('EXISTS', heads, bodies) == 1 then redis.call('UNLINK', heads, bodies) end
  sizes[tier] = tonumber(redis.call('HGET', bodies, 'size') or 0)
end

local function remove(tier, text)
  local heads, bodies = keys_of(tier)
  local head = parse(text)
  redis.call('ZREM', heads, text)
  redis.call('HDEL', bodies, head.id .. ':keys', head.id .. ':records', head.id .. ':last')
  sizes[tier] = redis.call('HINCRBY', bodies, 'size', -head.size)
  return head.count
end

local function head_of(tier, id)
  local heads, bodies = keys_of(tier)
  local last = id and redis.call('HGET', bodies, id .. ':last')
  if not last then return nil end
  local prefix = last .. ' ' .. id
  return redis.call('ZRANGEBYLEX', heads, '[' .. prefix .. ' ', '(' .. prefix .. '!')[1]
end

local function reindex(tier)
  local heads, bodies = keys_of(tier)
  local oldest_id, oldest_text = math.huge, nil
  for _, text in ipairs(redis.call('ZRANGE', heads, 0, -1)) do
    local last, id = text:match('^(%d+) (%d+)')
    redis.call('HSET', bodies, id .. ':last', last)
    if id + 0 < oldest_id then oldest_id, oldest_text = id + 0, text end
  end
  return oldest_text
end

local function drop_oldest(tier)
  local _, bodies = keys_of(tier)
  local id = redis.call('HGET', bodies, 'oldest')
  -- An earlier release that shares the store drops blocks by time, which leaves gaps in the ids.
  while id and id + 0 < redis.call('HGET', bodies, 'ids') + 0
      and redis.call('HEXISTS', bodies, id .. ':keys') == 0 do
    redis.call('HDEL', bodies, id .. ':last')
    id = string.format('%d', id + 1)
  end
  local text = head_of(tier, id) or reindex(tier)
  redis.call('HSET', bodies, 'oldest', string.format('%d', parse(text).id + 1))
  return remove(tier, text)
end

for at = 4, #ARGV, 8 do
  local tier, count = ARGV[at] + 0, ARGV[at + 1] + 0
  local first, last, longest = ARGV[at + 2] + 0, ARGV[at + 3] + 0, ARGV[at + 4] + 0
  local labels, keys, records = unpack(ARGV, at + 5, at + 7)
  local heads, bodies = keys_of(tier)
  local text = head_of(tier, redis.call('HGET', bodies, 'ids'))
  local old, id = text and parse(text), nil
  if old and old.count + count <= {RECORDS_PER_BLOCK}
      and old.size + #keys + #records <= max_joined then
    id, count, first = old.id, count + old.count, math.min(first, old.first)
    last, longest = math.max(last, old.last), math.max(longest, old.longest)
    for label in old.labels:gmatch('\\n[^\\n]*\\n') do
      if not labels:find(label, 1, true) then labels = labels .. label end
    end
    keys = redis.call('HGET', bodies, id .. ':keys') .. keys
    records = redis.call('HGET', bodies, id .. ':records') .. records
    remove(tier, text)
  end
  id = id or redis.call('HINCRBY', bodies, 'ids', 1)
  local size = #labels + #keys + #records + {_OVERHEAD_BYTES}
  local numbers = string.format('%017d %d %d %d %d %d ', last, id, count, size, first, longest)
  redis.call('ZADD', heads, 0, numbers .. labels)
  redis.call('HSET', bodies, id .. ':keys', keys, id .. ':records', records,
             id .. ':last', string.format('%017d', last))
  sizes[tier] = redis.call('HINCRBY', bodies, 'size', size)
end

while sizes[0] + sizes[1] + sizes[2] > max_bytes do
  local tier = sizes[0] > floor and 0 or sizes[1] > floor and 1 or 2
  dropped = dropped + drop_oldest(tier)
end
return {{dropped}}
"""
# This script takes a tier, the page's bounds, the latest start, a number of labels, the labels, and
# any keys. It returns the page's last head, if more may follow, and then each match with its keys.
_SCAN = f"""{_PRELUDE}
local heads, bodies = keys_of(ARGV[1] + 0)
local page = redis.call('ZREVRANGEBYLEX', heads, ARGV[2], ARGV[3], 'LIMIT', 0, {BLOCKS_PER_PAGE})
local found = {{page[{BLOCKS_PER_PAGE}] or ''}}
local latest_start, first_needle = ARGV[4] + 0, 6 + ARGV[5]
for _, text in ipairs(page) do
  local id, first = text:match('^%d+ (%d+) %d+ %d+ (%d+)')
  local wanted, keys = first + 0 <= latest_start, ''
  for at = 6, first_needle - 1 do wanted = wanted and text:find(ARGV[at], 1, true) end
  if wanted and ARGV[first_needle] then
    keys, wanted = redis.call('HGET', bodies, id .. ':keys') or '', false
    for at = first_needle, #ARGV do wanted = wanted or keys:find(ARGV[at], 1, true) end
  end
  if wanted then
    found[#found + 1] = text
    found[#found + 1] = keys
  end
end
return found
"""
_READ = f"""{_PRELUDE}
local _, bodies = keys_of(ARGV[1] + 0)
return {{redis.call('HGET', bodies, ARGV[2] .. ':records') or ''}}
"""


class RedisStore:
    """A `DurableStore` in Redis. It connects on demand, and its errors never hold the password."""

    max_append_bytes = 1 << 20

    def __init__(self, url: str, max_bytes: int) -> None:
        self._connection = RedisConnection(url)
        self.address = self._connection.address
        self._max_data_bytes = max_bytes * 3 // 4  # Redis's allocator rounds sizes up.

    def append(self, blocks: Sequence[Block]) -> int:
        limit = self._max_data_bytes
        arguments: list[int | bytes] = [limit, tier_floor(limit), max_joined_bytes(limit)]
        dropped = 0
        for block in blocks:
            packed = pack(block.records)
            if len(block.keys) + len(packed) > limit // 2:
                dropped += block.count
                continue
            arguments += (int(block.tier), block.count, block.first_wall_ns // 1000)
            arguments += (_round_up(block.last_wall_ns), _round_up(block.longest_ns))
            arguments += (block.labels, block.keys, packed)
        return dropped + int(self._run(_APPEND, *arguments)[0])

    def scan(self, wanted: BlockFilter) -> Iterator[Hit]:
        return latest_first(self._scan_tier(tier, wanted) for tier in wanted.tiers)

    def close(self) -> None:
        self._connection.close()

    def _scan_tier(self, tier: Tier, wanted: BlockFilter) -> Iterator[Hit]:
        after, oldest = b"+", b"[%017d" % _round_up(wanted.since_wall_ns)
        tests: list[int | bytes] = [wanted.until_wall_ns // 1000, len(wanted.labels)]
        tests += (*wanted.labels, *wanted.any_key)
        while True:
            last_head, *found = self._run(_SCAN, int(tier), after, oldest, *tests)
            for text, keys in zip(found[::2], found[1::2], strict=True):
                last, id, _, _, _, longest = map(int, text.split(b" ", 6)[:6])
                if longest * 1000 >= wanted.min_duration_ns:  # The script has tested the rest.
                    yield Hit(tier, last * 1000, keys, partial(self._read, tier, id))
            if not last_head:
                return
            after = b"(" + last_head

    def _read(self, tier: Tier, id: int) -> list[Record]:
        return unpack(self._run(_READ, int(tier), id)[0])

    def _run(self, script: str, *arguments: int | bytes) -> list[Any]:
        reply = self._connection.run(script, _KEYS, arguments)
        if isinstance(reply, int):
            raise newer_format(reply)
        return list(reply)


def _round_up(nanoseconds: int) -> int:
    return -(-nanoseconds // 1000)
