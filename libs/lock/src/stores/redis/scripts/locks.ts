import { OPEN_BATCH, script } from './script.js';

/** Runs a batch of lock operations. docs/data-in-redis.md gives the form of a lock's hash. */
export const LOCKS = script(`${OPEN_BATCH}
-- Actions:
--   acquire TTL LIMIT FIXED QUEUE NOTE   gives a token, or { QUEUED, FRESH or BUSY, the time to the next lease's end }
--   renew TTL LIMIT FIXED TOKEN NOTE     makes the lease last at least TTL; 'extend' makes it last exactly that
--   adopt TTL 0 0 0 NOTE FIXED-ID        gives { ADOPTED, token, limit }
--   release, withdraw                    end a claim that has, or has not, begun its work
--   unadopt                              makes an adopted lease, whose work has not begun, fixed again
--   evict, force, inspect, tidy
-- Gives { now, state, reply 1, ..., reply n }, then the number of each operation that left work undone,
-- and the sender's own wake-ups as text.
local OK, GONE, FORCED, QUIET, AGAIN, CONTENDED, FOREIGN = 0, -1, -2, -3, -4, -5, -6
local QUEUED, FRESH, BUSY, ADOPTED = 1, 2, 3, 4
local READER, HANDOVER_MAX, WAITERS_SHOWN = 0, 10000, 10
-- The short form: its name, deadline, token and stamp. Text follows.
local SOLO, SOLO_TEXT = '<c5ddd', 30
-- Claims that one call may grant, drop or check beyond those it names, so that it stays short.
local BUDGET, HOLDERS_QUESTIONED = 96, 8

local replies, count, now, micros = openBatch()
if not count then return replies end
local call, try, KEYS, ARGV = redis.call, redis.pcall, KEYS, ARGV
local stamp, who = ARGV[1] + 0, string.sub(ARGV[6], 4)
local expires, mode = string.sub(ARGV[6], 1, 1) == 'e', string.sub(ARGV[6], 2, 2)
local quiet = mode ~= 'o' and mode ~= 'g'
-- A full Redis lets a script write once it has made a write that needs no memory. Locks must go on working then.
try('HDEL', KEYS[1], '~locked:none')

--
-- The short paths, for a lock that only one claim has asked for. They come before any function is defined,
-- since Redis builds every function anew on each call.
--

-- The least token that may be given. It rises, since a batch can grant a key, delete it and grant it again.
local floor, given = micros, count > 1 and {}
-- What the short paths leave: the keys in order, and by key the operations on it.
local busyKeys, deferred
local first = 1
for at = 7 + count, #ARGV, 2 do
  local action, last = ARGV[at], ARGV[at + 1] or count
  local name, terms, ttl, isFixed, note = string.match(action, '^(%a+) ((%d+) %d+ (%d) )%d+ (%S*)')
  local solo
  for number = first, last do
    local key, id, reply = KEYS[number], ARGV[6 + number], nil
    if deferred and deferred[key] then reply = nil
    elseif action == 'release' then
      if try('HDEL', key, id) == 1 then reply = OK end
    elseif name == 'acquire' then
      if not quiet and try('EXISTS', key) == 0 then
        if given and given[key] == floor then floor, solo = floor + 1, nil end
        -- The note goes before the sender's id, where release 0.1.0 does not mind it.
        solo = solo or struct.pack(SOLO, 'solo1', now + ttl, floor, stamp) .. terms .. (note == '' and who or note .. '|' .. who)
        call('HSET', key, id, solo)
        if expires then call('PEXPIRE', key, ttl) end
        if given then given[key] = floor end
        reply = floor
      end
    elseif name == 'renew' or name == 'extend' then
      local stored = try('HGET', key, id)
      if type(stored) == 'string' and string.match(stored, '^%d+ %d+ (%d)', SOLO_TEXT) == isFixed then
        local form, deadline, token, lastStamp = struct.unpack(SOLO, stored)
        if deadline > now and stamp >= lastStamp then
          deadline = name == 'renew' and math.max(deadline, now + ttl) or now + ttl
          local head = struct.pack(SOLO, form, deadline, token, stamp)
          call('HSET', key, id, head .. string.sub(stored, SOLO_TEXT))
          if expires then call('PEXPIRE', key, deadline - now) else call('PERSIST', key) end
          reply = OK
        end
      end
    end
    replies[2 + number] = reply or AGAIN
    if not reply then
      busyKeys, deferred = busyKeys or {}, deferred or {}
      if not deferred[key] then busyKeys[#busyKeys + 1], deferred[key] = key, {} end
      table.insert(deferred[key], { number = number, action = action, id = id })
    end
  end
  first = last + 1
end
-- One operation, in a batch that did not check the replication id, gives its reply bare. That is faster to read.
if not busyKeys then return (given or replies[2] ~= 0) and replies or replies[3] end
if given and next(given) then floor = floor + 1 end

--
-- Reading and writing the hash of one lock. Changes are kept in tables and written at the end,
-- so an operation that fails leaves nothing half done.
--

local encode, decode = cmsgpack.pack, cmsgpack.unpack
local me, channel = string.match(who, '^(%S+) %S+ (.*)')
local key, lock, claims, peers, changed, removed

local function decodeClaim(id, raw)
  if not raw then return false end
  local deadline, token, limit, ttl, fixed, forced, sent, sender, before, after, putBack, fixedUntil, note = decode(raw)
  return { id = id, deadline = deadline, token = token, limit = limit, ttl = ttl, fixed = fixed,
    forced = forced, stamp = sent, who = sender, prev = before, next = after, putBack = putBack, fixedUntil = fixedUntil,
    note = note }
end

-- A peer is an instance that has waiters on this key.
local function decodePeer(raw)
  if not raw then return false end
  local alive, sent, address, waiters = decode(raw)
  return { alive = alive, stamp = sent, channel = address, waiters = waiters }
end

local function claim(id)
  if claims[id] == nil then claims[id] = decodeClaim(id, call('HGET', key, 'c:' .. id)) end
  return claims[id]
end

local function peerOf(c)
  local client = string.match(c.who, '^%S+')
  if peers[client] == nil then peers[client] = decodePeer(call('HGET', key, 'p:' .. client)) end
  return peers[client]
end

local function edit(id)
  changed[id] = claim(id)
  return changed[id]
end

-- Holders and waiters are two linked lists. The first one's prev and the last one's next are never read.
local function append(list, c)
  c.prev, c.next = list[2], ''
  if list[2] == '' then list[1] = c.id else edit(list[2]).next = c.id end
  list[2], claims[c.id], changed[c.id] = c.id, c, c
end

local function following(list, c)
  return list[2] == c.id and '' or c.next
end

local function unlink(list, c)
  local isFirst, isLast = list[1] == c.id, list[2] == c.id
  if isFirst then list[1] = isLast and '' or c.next end
  if isLast then list[2] = isFirst and '' or c.prev end
  if not isFirst and not isLast then edit(c.prev).next, edit(c.next).prev = c.next, c.prev end
  claims[c.id], changed[c.id] = false, false
end

local function hold(c, deadline)
  if lock.count == 0 then lock.due, lock.cursor = deadline, '' end
  c.deadline, lock.count = deadline, lock.count + 1
  lock.limits[c.limit] = (lock.limits[c.limit] or 0) + 1
  append(lock.holders, c)
end

local function endsAt(c, deadline)
  c.deadline, changed[c.id] = deadline, c
  if deadline < lock.due then lock.due = deadline end
  if deadline < lock.low then lock.low = deadline end
  if deadline > lock.last or (lock.count == 1 and lock.waiting == 0) then lock.last = deadline end
end

-- Gives false if the key holds something that is not a lock of ours.
local function read(name, id)
  key, claims, peers, changed, removed = name, {}, {}, {}, {}
  local raw = try('HMGET', key, 'lock1', 'c:' .. id, 'p:' .. me)
  if raw.err and string.find(raw.err, 'WRONGTYPE', 1, true) then return false end
  if raw.err then error(raw) end
  claims[id], peers[me] = decodeClaim(id, raw[2]), decodePeer(raw[3])
  local token, forced, held, waiting, due, low, cursor, last, holders, queue, limits
  if raw[1] then token, forced, held, waiting, due, low, cursor, last, holders, queue, limits = decode(raw[1]) end
  lock = { token = token or 0, forced = forced or 0, count = held or 0, waiting = waiting or 0, due = due or 0,
    low = low or 0, cursor = cursor or '', last = last or 0, holders = holders or { '', '' },
    queue = queue or { '', '' }, limits = limits or {}, stored = raw[1], news = {} }
  if raw[1] then return true end

  local fields = call('HLEN', key)
  if fields == 0 then return true end
  local solo = fields == 1 and call('HGETALL', key)
  if not solo or string.sub(solo[2], 1, 5) ~= 'solo1' then return false end
  local _, deadline, soloToken, sent = struct.unpack(SOLO, solo[2])
  local ttl, limit, fixed, holder = string.match(solo[2], '^(%d+) (%d+) (%d) (.*)', SOLO_TEXT)
  local c = { id = solo[1], token = soloToken, limit = limit + 0, ttl = ttl + 0, fixed = fixed == '1',
    forced = false, stamp = sent, who = holder }
  hold(c, deadline)
  lock.token, lock.last, lock.stored, removed[1] = soloToken, deadline, true, c.id
  return true
end

local function write()
  if lock.count == 0 and lock.waiting == 0 then
    if lock.stored then call('DEL', key) end
    return
  end
  local n, fields = 2, { 'lock1', encode(lock.token, lock.forced, lock.count, lock.waiting, lock.due, lock.low,
    lock.cursor, lock.last, lock.holders, lock.queue, lock.limits) }
  for id, c in pairs(changed) do
    if c then
      n, fields[n + 1], fields[n + 2] = n + 2, 'c:' .. id,
        encode(c.deadline, c.token, c.limit, c.ttl, c.fixed, c.forced, c.stamp, c.who, c.prev, c.next,
          c.putBack or false, c.fixedUntil or false, c.note or '')
    else removed[#removed + 1] = 'c:' .. id end
  end
  for client, p in pairs(peers) do
    if p and p.waiters == 0 then removed[#removed + 1] = 'p:' .. client
    elseif p and p.changed then
      n, fields[n + 1], fields[n + 2] = n + 2, 'p:' .. client, encode(p.alive, p.stamp, p.channel, p.waiters)
    end
  end
  -- Write before deleting: while its slot migrates, a key that has vanished cannot be made again.
  if n > 2 or fields[2] ~= lock.stored then call('HSET', key, unpack(fields)) end
  if removed[1] then call('HDEL', key, unpack(removed)) end
  if expires then call('PEXPIRE', key, lock.last > now and lock.last - now or 1) else call('PERSIST', key) end
end

--
-- The rules: who is admitted, and who is next. A claim with deadline 0 is a waiter.
--

local budget, unfinished = BUDGET, false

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
  lock.news[#lock.news + 1] = { to, string.format('[%s,"%.0f",%.0f,%s]', quoted(id), token, after, quoted(key)) }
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
  lock.count, lock.limits[c.limit] = lock.count - 1, lock.limits[c.limit] > 1 and lock.limits[c.limit] - 1 or nil
  unlink(lock.holders, c)
end

local function revoke(c)
  if not c.forced then table.insert(lock.news, { channelOf(c), '[' .. quoted(c.id) .. ']' }) end
  c.forced, changed[c.id] = true, c
end

local function isForced(c)
  return c.forced or c.token <= lock.forced
end

-- Whether every holder's limit allows this many.
local function allows(holders)
  for limit in pairs(lock.limits) do
    if limit ~= READER and holders > limit then return false end
  end
  return true
end

local function admits(limit)
  return not quiet and (limit == READER or lock.count < limit) and allows(lock.count + 1)
end

local function grant(c, span)
  lock.token = math.max(lock.token + 1, floor)
  c.token = lock.token
  hold(c, now + span)
  endsAt(c, now + span)
end

-- No lease ends before lock.due. Once that has passed, walk the holders, over several calls if they are many.
local function dropEndedLeases()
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

-- Grants waiters while there is room. With 'thorough' it also drops dead ones from the front of a full lock's queue.
local function serveQueue(thorough)
  while lock.waiting > 0 and (thorough or allows(lock.count + 1)) do
    local c = claim(lock.queue[1])
    local p = peerOf(c)
    if (p.alive > now and not admits(c.limit)) or not spend() then return end
    drop(c)
    if p.alive > now then
      grant(c, math.min(c.ttl, HANDOVER_MAX))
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

-- After a loss of data there can be more holders than a limit allows. Those that were put back are
-- certainly at work, so they stand first, and then the latest grants.
local function revokeSurplus()
  if allows(lock.count) then return end
  local holders, room = liveHolders(math.huge), math.huge
  table.sort(holders, function(one, other)
    if (not one.putBack) ~= (not other.putBack) then return not other.putBack end
    return one.token > other.token
  end)
  for place, c in ipairs(holders) do
    if c.limit ~= READER then room = math.min(room, c.limit) end
    if place > room then revoke(c) end
  end
end

-- A snapshot or a replica may bring back holders that have ended. An instance that is told of a grant
-- which it does not know withdraws it.
local function questionHolders()
  for _, c in ipairs(liveHolders(HOLDERS_QUESTIONED)) do
    if not c.fixed then tellGranted(channelOf(c), c.id, 0, 0) end
  end
end

-- The claim with this id, unless it is a lease that has ended.
local function living(id)
  local c = claim(id)
  if c and c.deadline > 0 and c.deadline <= now then drop(c) end
  return claims[id]
end

local function newClaim(id, op)
  return { id = id, deadline = 0, token = 0, limit = op.limit, ttl = op.ttl, fixed = op.fixed, forced = false,
    stamp = stamp, who = who, prev = '', next = '', note = op.note }
end

local function keepPeerAlive(ttl)
  local p = peers[me] or { alive = 0, stamp = 0, channel = '', waiters = 0 }
  p.alive, p.stamp = math.max(p.alive, now + math.min(ttl, HANDOVER_MAX)), stamp
  p.channel, p.changed, peers[me] = channel, true, p
  if p.alive > lock.last then lock.last = p.alive end
  return p
end

--
-- The actions.
--

local actions = {}

function actions.acquire(id, op)
  if peers[me] then keepPeerAlive(op.ttl) end
  local c = living(id)
  -- A request from a dead connection may arrive after a later one.
  if c and stamp > c.stamp then
    c.stamp, changed[id] = stamp, c
    -- Its work has not begun, so a grant from around a loss of data can simply be taken back.
    if c.deadline > 0 and (quiet or not allows(lock.count)) then drop(c) end
  end
  serveQueue()
  c = claims[id]
  if not c and lock.waiting == 0 and admits(op.limit) then
    c = newClaim(id, op)
    grant(c, op.ttl)
    return c.token
  elseif c and c.deadline > 0 then
    if quiet then return QUIET elseif isForced(c) then return FORCED elseif not allows(lock.count) then return AGAIN end
    c.fixed = c.fixed or op.fixed
    endsAt(c, math.max(c.deadline, now + op.ttl))
    return c.token
  end
  if mode == 'g' then questionHolders() end
  local left = lock.count > 0 and math.max(lock.due - now, 1) or op.ttl
  if op.queue then
    if c then return { QUEUED, left } end
    local p = keepPeerAlive(op.ttl)
    p.waiters, lock.waiting = p.waiters + 1, lock.waiting + 1
    -- It becomes fixed, and so open to adoption, only when its sender takes the grant. A snapshot may bring it back.
    c = newClaim(id, op)
    c.fixed = false
    append(lock.queue, c)
    return { FRESH, left }
  end
  if unfinished then return AGAIN end
  if c then drop(c); serveQueue() end
  return quiet and QUIET or { BUSY, left }
end

function actions.withdraw(id)
  local c = living(id)
  if c then drop(c) end
  serveQueue()
  if not c then return GONE end
  return c.deadline > 0 and isForced(c) and FORCED or CONTENDED
end

function actions.release(id)
  revokeSurplus()
  return actions.withdraw(id)
end

-- The rest are built only when asked for, since a busy lock needs none of them.
local function defineOtherActions()
  function actions.renew(id, op)
    local c = living(id)
    if not c or c.deadline == 0 then
      -- Nothing has been granted since the data was lost, so whoever held the lock then still does.
      if mode ~= 'r' then return GONE end
      if c then drop(c) end
      c = newClaim(id, op)
      c.token = op.token
      hold(c, now + op.ttl)
    elseif isForced(c) then return FORCED
    -- On a quorum a lease becomes fixed, and so open to adoption, only with the token that the majority gave.
    elseif op.fixed and not c.fixed then c.fixed, c.token = true, op.token end
    lock.token = math.max(lock.token, c.token)
    c.putBack = c.putBack or mode == 'r'
    if not quiet then revokeSurplus() end
    if c.forced then return FORCED end
    if stamp >= c.stamp then c.stamp, c.who, c.note = stamp, who, op.note
    elseif op.name == 'extend' then return OK end
    endsAt(c, op.name == 'renew' and math.max(c.deadline, now + op.ttl) or now + op.ttl)
    return OK
  end
  actions.extend = actions.renew

  function actions.adopt(id, op)
    if quiet then return QUIET end
    local c, fixed = living(id), living(op.from)
    if not c and fixed and fixed.fixed and fixed.deadline > 0 and not isForced(fixed) then
      revoke(fixed)
      drop(fixed)
      c = newClaim(id, op)
      c.token, c.limit, c.fixedUntil = fixed.token, fixed.limit, fixed.deadline
      hold(c, now + op.ttl)
    end
    if not c or isForced(c) then return GONE end
    endsAt(c, math.max(c.deadline, now + op.ttl))
    return { ADOPTED, c.token, c.limit }
  end

  function actions.unadopt(id)
    local c = living(id)
    if not c or not c.fixedUntil then return GONE end
    endsAt(c, c.fixedUntil)
    c.fixed, c.fixedUntil = true, false
    return OK
  end

  function actions.evict(id)
    if quiet and mode ~= 'l' then return QUIET end
    local c = living(id)
    if not c or c.deadline == 0 then return GONE end
    revoke(c)
    if c.fixed then drop(c); serveQueue() end
    return OK
  end

  function actions.force()
    if quiet and mode ~= 'l' then return QUIET end
    if lock.count == 0 then return GONE end
    lock.forced, lock.due, lock.cursor, budget = lock.token, 0, '', math.max(budget, 1)
    dropEndedLeases()
    return OK
  end

  local function shown(c, ...)
    return { c.id, string.match(c.who, ' (%S+)'), string.match(c.who, '^(%S+)|') or c.note or '', ... }
  end

  -- Gives the number of waiters, the holder at which to go on, a page of holders from 'from', and the first waiters.
  function actions.inspect(from)
    if from ~= '' and (not claim(from) or claim(from).deadline == 0) then return AGAIN end
    local holders, waiters, id = {}, {}, lock.queue[1]
    while id ~= '' and #waiters < WAITERS_SHOWN do
      waiters[#waiters + 1], id, budget = shown(claim(id)), following(lock.queue, claim(id)), budget - 0.5
    end
    id = from == '' and lock.holders[1] or from
    while id ~= '' and (budget > 0 or #holders == 0) do
      local c = claim(id)
      if c.deadline > now then table.insert(holders, shown(c, c.token, c.deadline - now, isForced(c) and 1 or 0)) end
      id, budget = following(lock.holders, c), budget - 0.5
    end
    return { lock.waiting, id, holders, waiters }
  end

  -- Does only what every action does first. Gives how long the key may still be needed.
  function actions.tidy()
    return lock.count + lock.waiting > 0 and math.max(lock.last - now, 1) or 0
  end
end

--
-- The batch. The operations on one key share one reading and one writing of it.
--

local undone, news = {}, {}

local function parse(action)
  local name, ttl, limit, fixed, extra, note, from = string.match(action, '^(%a+) (%d+) (%d+) (%d) (%d+) (%S*) ?(.*)')
  if not name then return { name = action } end
  return { name = name, ttl = ttl + 0, limit = limit + 0, fixed = fixed == '1', queue = extra == '1',
    token = extra + 0, note = note, from = from }
end

local function perform(name, operations)
  local ours = read(name, operations[1].id)
  for _, operation in ipairs(operations) do
    local number, op = operation.number, parse(operation.action)
    if ours then
      -- However much the batch has spent, every operation can make one hand-over.
      budget, unfinished = math.max(budget, 3), false
      dropEndedLeases()
      if op.name ~= 'acquire' and op.name ~= 'release' and op.name ~= 'withdraw' then serveQueue(true) end
      if not actions[op.name] then defineOtherActions() end
      replies[2 + number] = actions[op.name](operation.id, op)
      if unfinished then table.insert(undone, number) end
    elseif op.name == 'acquire' or op.name == 'inspect' then replies[2 + number] = { FOREIGN, call('PTTL', name) }
    else replies[2 + number] = GONE end
  end
  if not ours then return end
  write()
  -- Only what has been written may be told.
  for _, item in ipairs(lock.news) do
    news[item[1]] = news[item[1]] or {}
    table.insert(news[item[1]], item[2])
  end
end

for _, name in ipairs(busyKeys) do
  local ok, fault = pcall(perform, name, deferred[name])
  if not ok then
    local text = type(fault) == 'table' and fault.err or tostring(fault)
    for _, operation in ipairs(deferred[name]) do replies[2 + operation.number] = text end
  end
end
for _, number in ipairs(undone) do table.insert(replies, number) end
for to, messages in pairs(news) do
  local text = '[' .. table.concat(messages, ',') .. ']'
  -- Where PUBLISH is refused, waiters find their grants by asking.
  if to == channel then table.insert(replies, text)
  else try('PUBLISH', to, text) end
end
return replies
`);
