/** How the short form begins, for Redis's `struct` library: its name, deadline, token and stamp. Text follows. */
export const SOLO = '<c5ddd';
export const SOLO_BYTES = 29;

/**
 * Lua that reads and writes the hash of one lock, in the format that docs/architecture.md gives.
 * Changes are kept in tables and written at the end, so an operation that fails leaves nothing half done.
 */
export const LOCK_STATE = `
local key, lock, claims, peers, changed, removed

local function decodeClaim(id, raw)
  if not raw then return false end
  local deadline, token, limit, ttl, fixed, forced, stamp, who, prev, next = decode(raw)
  return { id = id, deadline = deadline, token = token, limit = limit, ttl = ttl, fixed = fixed,
    forced = forced, stamp = stamp, who = who, prev = prev, next = next }
end

local function decodePeer(raw)
  if not raw then return false end
  local alive, stamp, channel, waiters = decode(raw)
  return { alive = alive, stamp = stamp, channel = channel, waiters = waiters }
end

local function claim(id)
  if claims[id] == nil then claims[id] = decodeClaim(id, call('HGET', key, 'c:' .. id)) end
  return claims[id]
end

local function peer(client)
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
  local first, last = list[1] == c.id, list[2] == c.id
  if first then list[1] = last and '' or c.next end
  if last then list[2] = first and '' or c.prev end
  if not first and not last then edit(c.prev).next, edit(c.next).prev = c.next, c.prev end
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
local function open(name, id)
  key, claims, peers, changed, removed = name, {}, {}, {}, {}
  local raw = redis.pcall('HMGET', key, 'lock1', 'c:' .. id, 'p:' .. me)
  if raw.err and string.find(raw.err, 'WRONGTYPE', 1, true) then return false end
  if raw.err then error(raw) end
  claims[id], peers[me] = decodeClaim(id, raw[2]), decodePeer(raw[3])
  local token, forced, count, waiting, due, low, cursor, last, holders, queue, limits
  if raw[1] then token, forced, count, waiting, due, low, cursor, last, holders, queue, limits = decode(raw[1]) end
  lock = { token = token or 0, forced = forced or 0, count = count or 0, waiting = waiting or 0, due = due or 0,
    low = low or 0, cursor = cursor or '', last = last or 0, holders = holders or { '', '' },
    queue = queue or { '', '' }, limits = limits or {}, stored = raw[1], news = {} }
  if raw[1] then return true end

  local fields = call('HLEN', key)
  if fields == 0 then return true end
  local solo = fields == 1 and call('HGETALL', key)
  if not solo or string.sub(solo[2], 1, 5) ~= 'solo1' then return false end
  local _, deadline, held, sent = struct.unpack('${SOLO}', solo[2])
  local ttl, limit, fixed, holder = string.match(solo[2], '^(%d+) (%d+) (%d) (.*)', ${SOLO_BYTES + 1})
  local c = { id = solo[1], token = held, limit = limit + 0, ttl = ttl + 0, fixed = fixed == '1', forced = false,
    stamp = sent, who = holder }
  hold(c, deadline)
  lock.token, lock.last, lock.stored, removed[1] = held, deadline, true, c.id
  return true
end

local function save()
  if lock.count == 0 and lock.waiting == 0 then
    if lock.stored then call('DEL', key) end
    return
  end
  local n, fields = 2, { 'lock1', encode(lock.token, lock.forced, lock.count, lock.waiting, lock.due, lock.low,
    lock.cursor, lock.last, lock.holders, lock.queue, lock.limits) }
  for id, c in pairs(changed) do
    if c then
      n, fields[n + 1], fields[n + 2] = n + 2, 'c:' .. id,
        encode(c.deadline, c.token, c.limit, c.ttl, c.fixed, c.forced, c.stamp, c.who, c.prev, c.next)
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
`;
