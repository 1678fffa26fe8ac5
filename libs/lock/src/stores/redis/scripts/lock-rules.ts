import { HANDOVER_MAX } from '../../../core/store.js';
import { Code, Wait } from './script.js';

/** Claims that one script call may grant, drop or check beyond those it names, so that it stays short. */
const BUDGET = 96;

/** Lua for the rules of a lock: who is admitted, who is next, and what each operation does. */
export const LOCK_RULES = `
local budget, unfinished, undone, news = ${BUDGET}, false, {}, {}

local function spend()
  unfinished = unfinished or budget <= 0
  budget = budget - 1
  return not unfinished
end

local function tell(to, ...)
  lock.news[#lock.news + 1] = { to, { ... } }
end

local function clientOf(c)
  return string.match(c.who, '^%S+')
end

local function drop(c)
  if c.deadline == 0 then
    local p = peer(clientOf(c))
    p.waiters, p.changed, lock.waiting = p.waiters - 1, true, lock.waiting - 1
    return unlink(lock.queue, c)
  end
  if lock.cursor == c.id then lock.cursor = following(lock.holders, c) end
  lock.count, lock.limits[c.limit] = lock.count - 1, lock.limits[c.limit] > 1 and lock.limits[c.limit] - 1 or nil
  unlink(lock.holders, c)
end

local function revoke(c)
  if not c.forced then tell(string.match(c.who, '^%S+ %S+ (.*)'), c.id) end
  c.forced, changed[c.id] = true, c
end

-- Limit 0 is a reader's.
local function admits(limit)
  if quiet or (limit > 0 and lock.count >= limit) then return false end
  for other in pairs(lock.limits) do
    if other > 0 and lock.count >= other then return false end
  end
  return true
end

local function grant(c, span)
  lock.token = math.max(lock.token + 1, floor)
  c.token = lock.token
  hold(c, now + span)
  endsAt(c, now + span)
end

-- No lease ends before lock.due. Once that has passed, walk the holders, over several calls if they are many.
local function reap()
  if lock.count == 0 or (lock.cursor == '' and now < lock.due) then return end
  if lock.cursor == '' then lock.cursor, lock.low = lock.holders[1], lock.last end
  while lock.cursor ~= '' and spend() do
    local c = claim(lock.cursor)
    lock.cursor = following(lock.holders, c)
    if c.deadline <= now then drop(c)
    else
      if c.deadline < lock.low then lock.low = c.deadline end
      if c.token <= lock.forced and not c.forced then revoke(c) end
    end
  end
  -- Among thousands of holders some lease is always ending, so rest between walks.
  if lock.cursor == '' then lock.due = math.max(lock.low, now + math.floor(lock.count / 20)) end
end

local function promote()
  while lock.waiting > 0 do
    local c = claim(lock.queue[1])
    local p = peer(clientOf(c))
    if (p.alive > now and not admits(c.limit)) or not spend() then return end
    drop(c)
    if p.alive > now then
      grant(c, math.min(c.ttl, ${HANDOVER_MAX}))
      tell(p.channel, c.id, string.format('%.0f', c.token), p.stamp, key)
    end
  end
end

-- The claim with this id, unless it is a lease that has ended.
local function living(id)
  local c = claim(id)
  if c and c.deadline > 0 and c.deadline <= now then drop(c) end
  return claims[id]
end

local function isForced(c)
  return c.forced or c.token <= lock.forced
end

local function newClaim(id, op)
  return { id = id, deadline = 0, token = 0, limit = op.limit, ttl = op.ttl, fixed = op.fixed, forced = false,
    stamp = stamp, who = who, prev = '', next = '' }
end

local function keepAlive(ttl)
  local p = peers[me] or { alive = 0, stamp = 0, channel = '', waiters = 0 }
  p.alive, p.stamp = math.max(p.alive, now + math.min(ttl, ${HANDOVER_MAX})), stamp
  p.channel, p.changed, peers[me] = channel, true, p
  if p.alive > lock.last then lock.last = p.alive end
  return p
end

local operations = {}

function operations.acquire(id, op)
  if peers[me] then keepAlive(op.ttl) end
  living(id)
  promote()
  local c = claims[id]
  if not c and lock.waiting == 0 and admits(op.limit) then
    c = newClaim(id, op)
    grant(c, op.ttl)
    return c.token
  elseif c and c.deadline > 0 then
    if quiet then return ${Code.Quiet} elseif isForced(c) then return ${Code.Forced} end
    endsAt(c, math.max(c.deadline, now + op.ttl))
    return c.token
  end
  local left = lock.count > 0 and math.max(lock.due - now, 1) or op.ttl
  if op.queue then
    if c then return { ${Wait.Queued}, left } end
    local p = keepAlive(op.ttl)
    p.waiters, lock.waiting = p.waiters + 1, lock.waiting + 1
    append(lock.queue, newClaim(id, op))
    return { ${Wait.Fresh}, left }
  end
  if unfinished then return ${Code.Again} end
  if c then drop(c); promote() end
  return quiet and ${Code.Quiet} or { ${Wait.Busy}, left }
end

function operations.renew(id, op)
  local c = living(id)
  if not c or c.deadline == 0 then
    -- Nothing has been granted since the data was lost, so whoever held the lock then still does.
    if not quiet or now >= tonumber(quietUntil) then return ${Code.Gone} end
    if c then drop(c) end
    c = newClaim(id, op)
    c.token, lock.token = op.token, math.max(lock.token, op.token)
    hold(c, now + op.ttl)
  end
  if isForced(c) then return ${Code.Forced} end
  -- A renewal from a dead connection may arrive after a later one.
  if stamp >= c.stamp then
    c.stamp, c.who = stamp, who
    endsAt(c, now + op.ttl)
  end
  return ${Code.Ok}
end

function operations.release(id)
  local c = living(id)
  if c then drop(c) end
  promote()
  return c and ${Code.Contended} or quiet and ${Code.Ok} or ${Code.Gone}
end

function operations.evict(id)
  if quiet then return ${Code.Quiet} end
  local c = living(id)
  if not c or c.deadline == 0 then return ${Code.Gone} end
  revoke(c)
  if c.fixed then drop(c); promote() end
  return ${Code.Ok}
end

function operations.force()
  if quiet then return ${Code.Quiet} end
  if lock.count == 0 then return ${Code.Gone} end
  lock.forced, lock.due, lock.cursor, budget = lock.token, 0, '', math.max(budget, 1)
  reap()
  return ${Code.Ok}
end

-- Gives the number of waiters, the holder at which to go on, and a page of holders that starts at \`from\`.
function operations.inspect(from)
  if from ~= '' and (not claim(from) or claim(from).deadline == 0) then return ${Code.Again} end
  local state, id = { lock.waiting, '' }, from == '' and lock.holders[1] or from
  while id ~= '' and (budget > 0 or #state == 2) do
    local c = claim(id)
    if c.deadline > now then table.insert(state, { c.id, string.match(c.who, ' (%S+)'), c.token, c.deadline - now }) end
    id, budget = following(lock.holders, c), budget - 0.5
  end
  state[2] = id
  return state
end

function operations.settle()
  return ${Code.Ok}
end

local function parse(what)
  local name, ttl, limit, fixed, last = string.match(what, '^(%a+) (%d+) (%d+) (%d) (%d+)')
  if not name then return { name = what } end
  return { name = name, ttl = ttl + 0, limit = limit + 0, fixed = fixed == '1', queue = last == '1', token = last + 0 }
end

-- The operations on one key, each { number, what, id }, share one reading and one writing of it.
local function perform(name, list)
  local ours = open(name, list[1][3])
  for _, item in ipairs(list) do
    local number, op = item[1], parse(item[2])
    if ours then
      -- However much the batch has spent, every operation can make one hand-over.
      budget, unfinished = math.max(budget, 3), false
      reap()
      if op.name ~= 'acquire' and op.name ~= 'release' then promote() end
      replies[2 + number] = operations[op.name](item[3], op)
      if unfinished then table.insert(undone, number) end
    elseif op.name == 'acquire' or op.name == 'inspect' then
      replies[2 + number] = { ${Code.Foreign}, call('PTTL', name) }
    else replies[2 + number] = ${Code.Gone} end
  end
  if not ours then return end
  save()
  -- Only what has been written may be told.
  for _, item in ipairs(lock.news) do
    news[item[1]] = news[item[1]] or {}
    table.insert(news[item[1]], item[2])
  end
end

local function finish()
  for _, number in ipairs(undone) do table.insert(replies, number) end
  for to, messages in pairs(news) do
    -- A user without channels is refused the PUBLISH, and its waiters poll instead.
    if to == channel then table.insert(replies, cjson.encode(messages))
    else redis.pcall('PUBLISH', to, cjson.encode(messages)) end
  end
end
`;
