// The part of the lock script that says who is admitted, and who is next.
import { HANDOVER_MAX, OUT_OF_TOUCH } from '../../../core/time/time-limits.js';
import { Mode } from './script.js';

export const LOCK_RULES = `
local READER, HANDOVER_MAX = 0, ${HANDOVER_MAX}
-- How many claims one script call may grant, drop or check beyond those it names, so that it stays short.
local BUDGET, HOLDERS_QUESTIONED = 96, 8

local budget, unfinished = BUDGET, false
-- Set only on inherited data, like the functions that use them. See recoveredMode in script.ts.
local since, recent, departed = string.match(mode, '^${Mode.Recovered} (%d+) (%d)(.*)')

-- Gives whether the budget allows one more step. What is left undone is reported, and the sender asks for the rest.
local function spend()
  unfinished = unfinished or budget <= 0
  budget = budget - 1
  return not unfinished
end

-- Wake-ups are JSON. Some builds of Redis 6 have no cjson.
local function quoted(text)
  local function escape(character) return string.format('\\\\u%04x', string.byte(character)) end
  return '"' .. string.gsub(text, '[%c"\\\\]', escape) .. '"'
end

local function tellGranted(to, id, token, after)
  lock.wakeUps[#lock.wakeUps + 1] = { to, string.format('[%s,"%.0f",%.0f,%s]', quoted(id), token, after, quoted(key)) }
end

local function channelOf(c)
  return string.match(c.who, '^%S+ %S+ (.*)')
end

local function drop(c)
  if c.deadline == 0 then
    local p = peerOf(c)
    p.waiters, p.changed, lock.waiting = p.waiters - 1, true, lock.waiting - 1
    return unlink(lock.queue, c)
  end
  if lock.cursor == c.id then lock.cursor = following(lock.holders, c) end
  lock.holding, lock.limits[c.limit] = lock.holding - 1, lock.limits[c.limit] > 1 and lock.limits[c.limit] - 1 or nil
  unlink(lock.holders, c)
end

local function revoke(c)
  if not c.forced then table.insert(lock.wakeUps, { channelOf(c), '[' .. quoted(c.id) .. ']' }) end
  c.forced, changed[c.id] = true, c
  -- A dead holder never leaves, and its lease may have hours left. One that is only cut off is told by then.
  if not c.fixed then endsAt(c, math.min(c.deadline, now + ${OUT_OF_TOUCH})) end
end

local function isForced(c)
  return c.forced or c.token <= lock.forcedUpTo
end

-- Whether every holder's limit allows this many.
local function allows(holders)
  for limit in pairs(lock.limits) do
    if limit ~= READER and holders > limit then return false end
  end
  return true
end

local function admits(limit)
  return not quiet and (limit == READER or lock.holding < limit) and allows(lock.holding + 1)
end

local function grant(c, span)
  lock.token = math.max(lock.token + 1, floor)
  c.token = lock.token
  hold(c, now + span)
  endsAt(c, now + span)
end

-- No lease ends before lock.due. Once that has passed, this walks the holders, over several calls if they are many.
local function dropEndedLeases()
  if lock.holding == 0 or (lock.cursor == '' and now < lock.due) then return end
  if lock.cursor == '' then lock.cursor, lock.earliest = lock.holders[1], lock.latest end
  while lock.cursor ~= '' and spend() do
    local c = claim(lock.cursor)
    lock.cursor = following(lock.holders, c)
    if c.deadline <= now then drop(c)
    else
      if c.deadline < lock.earliest then lock.earliest = c.deadline end
      if c.token <= lock.forcedUpTo then revoke(c) end
    end
  end
  -- Among thousands of holders some lease is always ending, so rest between walks.
  if lock.cursor == '' then lock.due = math.max(lock.earliest, now + math.floor(lock.holding / 20)) end
end

-- Whether nothing has shown this claim to be alive in this epoch: neither a grant nor a renewal.
local isInherited = since and function(c)
  return c.token < since * 1000 and c.deadline < since + c.ttl
end

-- Whether a snapshot or a replica has brought this claim back after its instance shut down.
local isOrphan = since and function(c)
  return isInherited(c) and string.find(departed, string.match(c.who, '([^|%s]+) '), 1, true)
end

-- Grants waiters while there is room. With 'thorough' it also drops dead ones from the front of a full lock's queue.
local function serveQueue(thorough)
  while lock.waiting > 0 and (thorough or allows(lock.holding + 1)) do
    local c = claim(lock.queue[1])
    local p = peerOf(c)
    if (p.alive > now and not admits(c.limit)) or not spend() then return end
    drop(c)
    if p.alive > now and not (since and isOrphan(c)) then
      -- The lease counts from its instance's last request, as it does for the waiter. So however many waiters have
      -- died, they hold the queue up for no longer than one dead holder would.
      local silence = math.max(now - (p.heardAt or now), 0)
      grant(c, math.max(math.min(c.ttl, HANDOVER_MAX) - silence, 1))
      tellGranted(p.channel, c.id, c.token, p.stamp)
    end
  end
end

local function liveHolders(most)
  local holders, id = {}, lock.holders[1]
  while id ~= '' and #holders < most do
    local c = claim(id)
    if c.deadline > now then holders[#holders + 1] = c end
    id = following(lock.holders, c)
  end
  return holders
end

-- After a loss of data there can be more holders than a limit allows. Those that were put back are certainly at work,
-- so they stand first. Next come fixed leases, whose takers may have left, and within each kind the latest grants.
local function revokeSurplus()
  if allows(lock.holding) then return end
  local holders, room = liveHolders(math.huge), math.huge
  table.sort(holders, function(one, other)
    if (not one.putBack) ~= (not other.putBack) then return not other.putBack end
    if not one.putBack and one.fixed ~= other.fixed then return one.fixed end
    return one.token > other.token
  end)
  local best = holders[1]
  for place, c in ipairs(holders) do
    -- During the quiet period, one that has not been put back yet may still be. It cannot be judged until the end.
    if quiet and not c.putBack then return end
    if c.limit ~= READER then room = math.min(room, c.limit) end
    if place > room then
      revoke(c)
      -- Nobody would take a revoked fixed lease out. It had certainly ended, or been adopted, if a later grant of
      -- this key could not have been made beside it.
      if c.fixed and not c.putBack and c.token <= best.token and (c.limit == 1 or best.limit == 1) then drop(c) end
    end
  end
end

-- A snapshot or a replica may bring back holders that have ended. This tells each holder's instance of its grant
-- again, and an instance withdraws a grant that it does not know. Orphans go at once. Gives whether there were any.
local questionHolders = since and function()
  local holding = lock.holding
  -- A long lease can outlast the time in which every holder is questioned. Its token then shows that it is that old.
  if recent == '0' and (holding == 0 or (lock.limits[1] and lock or claim(lock.holders[1])).token >= since * 1000) then
    return false
  end
  for _, c in ipairs(liveHolders(HOLDERS_QUESTIONED)) do
    if not c.fixed and not c.fixedUntil and isOrphan(c) then drop(c)
    elseif not c.fixed and (recent == '1' or isInherited(c)) then tellGranted(channelOf(c), c.id, 0, 0) end
  end
  return lock.holding < holding
end

-- The claim with this id, unless it is a lease that has ended.
local function living(id)
  local c = claim(id)
  if c and c.deadline > 0 and c.deadline <= now then drop(c) end
  return claims[id]
end

local function newClaim(id, op)
  return { id = id, deadline = 0, token = 0, limit = op.limit, ttl = op.ttl, fixed = op.fixed, forced = false,
    stamp = sentAt, who = sender, prev = '', next = '', note = op.note }
end

local function keepPeerAlive(ttl)
  local p = peers[me] or { alive = 0, stamp = 0, channel = '', waiters = 0 }
  p.alive, p.stamp = math.max(p.alive, now + math.min(ttl, HANDOVER_MAX)), sentAt
  p.heardAt, p.channel, p.changed, peers[me] = now, channel, true, p
  if p.alive > lock.latest then lock.latest = p.alive end
  return p
end
`;
