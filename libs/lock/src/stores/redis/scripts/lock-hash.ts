// The part of the lock script that reads and writes one lock's hash.
// docs/maintainers/data-in-redis.md describes the stored form.

// Each record's fields in their stored order, with the value, in Lua, of a field that is missing. A new field goes last.

const LOCK_FIELDS = {
  /** The last token given. */
  token: 0,
  /** Holders whose token is at most this have been forced out. */
  forcedUpTo: 0,
  holding: 0,
  waiting: 0,
  /** When to look for ended leases next. */
  due: 0,
  /** While a walk of the holders is unfinished: the earliest deadline seen so far, and the next holder to look at. */
  earliest: 0,
  cursor: "''",
  /** The latest deadline of any holder or waiter, which is how long the key is needed. */
  latest: 0,
  /** The ids of the first and the last claim in each list. */
  holders: "{ '', '' }",
  queue: "{ '', '' }",
  /** For each limit, the number of holders that have it. */
  limits: '{}',
};

const CLAIM_FIELDS = {
  /** 0 while it waits. */
  deadline: 0,
  token: 0,
  limit: 0,
  /** A holder's deadline less this is when its lease was last set. */
  ttl: 0,
  fixed: false,
  forced: false,
  /** The `sentAt` of its latest request. */
  stamp: 0,
  /** The `sender` of that request. */
  who: "''",
  prev: "''",
  next: "''",
  /** Its holder put it back after a loss of data. */
  putBack: false,
  /** For an adopted lease, the deadline that it had while it was fixed. */
  fixedUntil: false,
  note: "''",
};

/** A peer is an instance that has waiters on this key. Its waiters count as dead after `alive`. */
const PEER_FIELDS = {
  alive: 0,
  /** The `sentAt` of its latest request. */
  stamp: 0,
  channel: "''",
  waiters: 0,
  /** When that request arrived. Release 0.2.0 leaves it out whenever it writes the record. */
  heardAt: false,
};

/**
 * Lua for `pack<name>(record)` and `unpack<name>(text, id)`, which keep a record as MessagePack values in a row.
 * Unpacking a field that the hash does not have gives false.
 */
function packing(name: string, defaults: Record<string, string | number | boolean>): string {
  const fields = Object.keys(defaults);
  const values = (owner: string): string[] => fields.map((field) => `${owner}${field} or ${defaults[field]}`);
  const entries = values('').map((value, index) => `${fields[index]} = ${value}`);
  return `
local function pack${name}(record)
  return encode(${values('record.').join(',\n    ')})
end

local function unpack${name}(text, id)
  if not text then return false end
  local ${fields.join(', ')} = decode(text)
  return { id = id, ${entries.join(',\n    ')} }
end`;
}

export const LOCK_HASH = `
local encode, decode = cmsgpack.pack, cmsgpack.unpack
${packing('Lock', LOCK_FIELDS)}
${packing('Claim', CLAIM_FIELDS)}
${packing('Peer', PEER_FIELDS)}

local me, channel = string.match(sender, '^(%S+) %S+ (.*)')
-- The lock that is being worked on. Changes are kept in these tables and written at the end, so an operation that
-- fails leaves nothing half done. In 'claims' and 'peers', false means that the hash has no such field.
local key, lock, claims, peers, changed, removed

local function claim(id)
  if claims[id] == nil then claims[id] = unpackClaim(call('HGET', key, 'c:' .. id), id) end
  return claims[id]
end

local function peerOf(c)
  local client = string.match(c.who, '^%S+')
  if peers[client] == nil then peers[client] = unpackPeer(call('HGET', key, 'p:' .. client)) end
  return peers[client]
end

local function edit(id)
  changed[id] = claim(id)
  return changed[id]
end

-- Holders and waiters are two linked lists. The first claim's 'prev' and the last claim's 'next' may be out of date,
-- which saves a write, so they are never read.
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
  if lock.holding == 0 then lock.due, lock.cursor = deadline, '' end
  c.deadline, lock.holding = deadline, lock.holding + 1
  lock.limits[c.limit] = (lock.limits[c.limit] or 0) + 1
  append(lock.holders, c)
end

local function endsAt(c, deadline)
  c.deadline, changed[c.id] = deadline, c
  if deadline < lock.due then lock.due = deadline end
  if deadline < lock.earliest then lock.earliest = deadline end
  if deadline > lock.latest or (lock.holding == 1 and lock.waiting == 0) then lock.latest = deadline end
end

-- Reads the lock, the claim with this id and the sender's peer record, and turns the short form into the general one.
-- Gives false if the key holds something that is not a lock of ours.
local function read(name, id)
  key, claims, peers, changed, removed = name, {}, {}, {}, {}
  local raw = try('HMGET', key, 'lock1', 'c:' .. id, 'p:' .. me)
  if raw.err and string.find(raw.err, 'WRONGTYPE', 1, true) then return false end
  if raw.err then error(raw) end
  claims[id], peers[me] = unpackClaim(raw[2], id), unpackPeer(raw[3])
  lock = unpackLock(raw[1] or '')
  lock.stored, lock.wakeUps = raw[1], {}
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
  lock.token, lock.latest, lock.stored, removed[1] = soloToken, deadline, true, c.id
  return true
end

local function write()
  if lock.holding == 0 and lock.waiting == 0 then
    if lock.stored then call('DEL', key) end
    return
  end
  local n, fields = 2, { 'lock1', packLock(lock) }
  for id, c in pairs(changed) do
    if c then n, fields[n + 1], fields[n + 2] = n + 2, 'c:' .. id, packClaim(c)
    else removed[#removed + 1] = 'c:' .. id end
  end
  for client, p in pairs(peers) do
    if p and p.waiters == 0 then removed[#removed + 1] = 'p:' .. client
    elseif p and p.changed then n, fields[n + 1], fields[n + 2] = n + 2, 'p:' .. client, packPeer(p) end
  end
  -- Write before deleting: while its slot migrates, a key that has vanished cannot be made again.
  if n > 2 or fields[2] ~= lock.stored then call('HSET', key, unpack(fields)) end
  if removed[1] then call('HDEL', key, unpack(removed)) end
  if expires then call('PEXPIRE', key, lock.latest > now and lock.latest - now or 1) else call('PERSIST', key) end
end
`;
