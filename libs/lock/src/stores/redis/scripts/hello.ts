import { script } from './script.js';

/** The quiet period of a server that nobody knew, and the least of any other. */
const QUIET_MIN = 2000;
const QUIET_MAX = 30_000;
const SWEEP_EVERY = 60_000;

/** One history of one server: a stretch of time in which it lost no write. Times are by its clock. */
export interface History {
  run: string;
  replid: string;
  /** When it began, at the latest. */
  since: number;
  /** Until then, a deposed primary may still be granting. */
  overlapUntil: number;
  /** 0 once locks have been granted in it. */
  quietUntil: number;
}

export interface Greeting {
  /** What the client last heard here. */
  history?: History;
  /** The client has used these keys before, perhaps on another server. */
  returning: boolean;
  /** The longest lease of its own, and of any client when it last heard. */
  longest: number;
  heardLongest: number;
  overlap: number;
  first: boolean;
  /** The client could not reach it at first, so holders may be on their way back too. */
  keptOut: boolean;
  /** Stands in for `run_id` where INFO is denied. */
  canary?: string;
  /** The canary that was on record when the client chose its own. */
  seen?: string;
}

export interface Welcome {
  now: number;
  history: History;
  /** Writes may have been lost since the client last heard. */
  changed: boolean;
  longest: number;
  /** `maxmemory-policy`, and whether `maxmemory` is set. */
  policy: string;
  limited: boolean;
  cluster: boolean;
  /** It is this client's turn to sweep. */
  sweep: boolean;
}

/** Learns which history the server is in, and agrees on its quiet period with the other clients. */
export const HELLO = script(`#!lua flags=allow-oom
-- KEYS[1]  the hash in which clients share what they know; absent where the server has no slot for it
-- ARGV[1]  a Greeting, as JSON
-- Gives a Welcome, as JSON; 'blind' if INFO is denied and the greeting has no canary;
-- or 'again' if another client has put its canary on record meanwhile.
local greeting, time = cjson.decode(ARGV[1]), redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local info = greeting.canary and '' or redis.pcall('INFO', 'server', 'replication', 'memory', 'cluster')
if type(info) ~= 'string' then return 'blind' end

local function field(name)
  local _, last = string.find(info, '\\n' .. name .. ':', 1, true)
  return last and string.match(info, '^[^\\r]*', last + 1)
end

if field('role') == 'slave' then return redis.error_reply('READONLY This server is a replica') end
local run, replid = greeting.canary or field('run_id') or '', field('master_replid') or ''
local promoted = string.find(field('master_replid2') or '', '[^0]') ~= nil

-- The replid also changes when a first replica attaches, but only a promotion leaves a replid2.
local function current(history)
  return history and history.run == run and (history.replid == replid or not promoted)
end

-- Clients with and without INFO name histories differently, so they keep separate records.
local record = greeting.canary and 'canary1' or 'state1'
local raw = KEYS[1] and redis.call('HGET', KEYS[1], record)
local shared = raw and cjson.decode(raw) or { longest = 0, longestUntil = 0, sweptAt = 0 }
local dirty = false
if greeting.canary and shared.history and shared.history.run ~= run and shared.history.run ~= greeting.seen then
  return 'again'
end

local changed = greeting.returning and not current(greeting.history)
-- What the client had heard goes back on record, since the server may lose its data again before those leases end.
local reported = math.max(greeting.longest, changed and greeting.heardLongest or 0)
if reported > shared.longest or now > shared.longestUntil
  or (reported == shared.longest and now > shared.longestUntil - ${QUIET_MAX}) then
  -- A record from before a loss of data still counts for the quiet period that follows it.
  local kept = current(shared.history) and 0 or shared.longest
  shared.longest, shared.longestUntil, dirty = math.max(reported, kept), now + 2 * ${QUIET_MAX}, true
end

local history, known = shared.history, changed
if not current(history) then
  dirty = true
  if current(greeting.history) then history = greeting.history
  else
    known = changed or history ~= nil
    -- A server can take over an address, or come within reach, long after it started.
    local uptime = not (promoted or greeting.history or greeting.keptOut) and field('uptime_in_seconds')
    local since = uptime and math.min(now, (time[1] - uptime + 1) * 1000) or now
    local overlapUntil = since + ((promoted or greeting.canary) and known and greeting.overlap or 0)
    history = { run = run, replid = replid, since = since, overlapUntil = overlapUntil, quietUntil = since + ${QUIET_MIN} }
  end
end
if history.replid ~= replid then history.replid, dirty = replid, true end
if history.quietUntil > 0 then
  if changed and (promoted or greeting.canary) then
    history.overlapUntil = math.max(history.overlapUntil, history.since + greeting.overlap)
  end
  if known then
    local longest = math.min(math.max(shared.longest, greeting.heardLongest), ${QUIET_MAX})
    history.quietUntil, dirty = math.max(history.quietUntil, history.overlapUntil + longest), true
  end
  -- Once it has ended it never starts again, for others may have been granted what a latecomer holds.
  if now >= history.quietUntil or now < history.since - ${QUIET_MAX} then
    history.quietUntil, history.overlapUntil, dirty = 0, 0, true
  end
end

local policy = field('maxmemory_policy') or 'unknown'
local sweep = KEYS[1] ~= nil and history.quietUntil == 0 and policy ~= 'noeviction'
  and math.abs(now - shared.sweptAt) > (greeting.first and 1000 or ${SWEEP_EVERY})
if sweep then shared.sweptAt, dirty = now, true end
shared.history = history
if dirty and KEYS[1] then redis.call('HSET', KEYS[1], record, cjson.encode(shared)) end

return cjson.encode({ now = now, history = history, changed = changed, longest = shared.longest, policy = policy,
  limited = (field('maxmemory') or '0') ~= '0', cluster = field('cluster_enabled') == '1', sweep = sweep })
`);
