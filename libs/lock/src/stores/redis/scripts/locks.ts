import { LOCK_ACTIONS } from './lock-actions.js';
import { LOCK_HASH } from './lock-hash.js';
import { LOCK_RULES } from './lock-rules.js';
import { Code, Kind, OPEN_BATCH, script } from './script.js';

/** Runs a batch of lock operations. features/lock-operations.ts writes the actions and reads the replies. */
export const LOCKS = script(`${OPEN_BATCH}
-- An operation's id is a claim's. 'terms' stands for "ttl limit fixed", where a reader's limit is 0.
--
-- Action                         Does                                             Gives
--   acquire terms queue note     grants the claim, or with 'queue' 1 queues it    a token, or { QUEUED, JOINED or BUSY,
--                                                                                 the time until a lease may end }
--   renew terms token note       makes the lease last at least 'ttl'              OK, GONE or FORCED
--   extend terms token note      makes it last exactly 'ttl'                      the same
--   adopt terms 0 note fixedId   takes over a fixed lease                         { ADOPTED, token, limit } or GONE
--   unadopt                      makes an adopted lease fixed again               OK or GONE
--   release                      ends a claim whose work has begun                OK, CONTENDED, GONE or FORCED
--   withdraw                     ends a claim whose work has not begun            CONTENDED, GONE or FORCED
--   evict                        ends a fixed lease, or revokes another           OK or GONE
--   force                        revokes every holder                             OK or GONE
--   inspect                      lists the holders from the operation's id on     { waiting, next id, holders, waiters }
--   tidy                         drops what has ended                             how long the key is still needed
--
-- Output: { now, state }, the reply to each operation, the number of each operation that left work undone, and last,
-- as text, the wake-ups for the sender itself.
local OK, GONE, FORCED = ${Code.Ok}, ${Code.Gone}, ${Code.Forced}
local QUIET, AGAIN, CONTENDED = ${Code.Quiet}, ${Code.Again}, ${Code.Contended}
local QUEUED, JOINED, BUSY = ${Kind.Queued}, ${Kind.Joined}, ${Kind.Busy}
local ADOPTED, FOREIGN = ${Kind.Adopted}, ${Kind.Foreign}
-- The short form begins with its name, deadline, token and stamp. Its terms and holder follow as text, from this offset.
local SOLO, SOLO_TEXT = '<c5ddd', 30

sentAt = sentAt + 0
local call, try, KEYS, ARGV = redis.call, redis.pcall, KEYS, ARGV
-- A full Redis lets a script write once it has made a write that needs no memory. Locks must go on working then.
try('HDEL', KEYS[1], '~locked:none')

--
-- The short paths, for a lock that only one claim has asked for. They come before any function is defined,
-- since Redis builds every function anew on each call.
--

-- 'floor' is the least token that may be given, and 'given' has the last token of each key. One batch can grant a
-- key, delete it and grant it again, and the floor then rises so that the second token is greater.
local floor, given = micros, count > 1 and {}
-- What is left for the general path: the keys in order, for each key its operations, and whether any of those is
-- neither a request for a lock nor its end.
local busyKeys, deferred, otherActions
local first = 1
for at = HEADER_LENGTH + count + 1, #ARGV, 2 do
  local action, last = ARGV[at], ARGV[at + 1] or count
  local name, terms, ttl, isFixed, note = string.match(action, '^(%a+) ((%d+) %d+ (%d) )%d+ (%S*)')
  local solo
  for number = first, last do
    local key, id, reply = KEYS[number], ARGV[HEADER_LENGTH + number], nil
    if deferred and deferred[key] then reply = nil
    elseif action == 'release' then
      if try('HDEL', key, id) == 1 then reply = OK end
    elseif name == 'acquire' then
      if not quiet and try('EXISTS', key) == 0 then
        if given and given[key] == floor then floor, solo = floor + 1, nil end
        -- The short form has no field for the note, which stands before the holder's id instead.
        solo = solo or struct.pack(SOLO, 'solo1', now + ttl, floor, sentAt) .. terms ..
          (note == '' and sender or note .. '|' .. sender)
        call('HSET', key, id, solo)
        if expires then call('PEXPIRE', key, ttl) end
        if given then given[key] = floor end
        reply = floor
      end
    elseif name == 'renew' or name == 'extend' then
      local stored = try('HGET', key, id)
      if type(stored) == 'string' and string.match(stored, '^%d+ %d+ (%d)', SOLO_TEXT) == isFixed then
        local form, deadline, token, lastStamp = struct.unpack(SOLO, stored)
        if deadline > now and sentAt >= lastStamp then
          deadline = name == 'renew' and math.max(deadline, now + ttl) or now + ttl
          local head = struct.pack(SOLO, form, deadline, token, sentAt)
          local text = string.sub(stored, SOLO_TEXT)
          if name == 'extend' then text = string.gsub(text, '^%d+', ttl) end
          call('HSET', key, id, head .. text)
          if expires then call('PEXPIRE', key, deadline - now) else call('PERSIST', key) end
          reply = OK
        end
      end
    end
    replies[2 + number] = reply or AGAIN
    if not reply then
      busyKeys, deferred = busyKeys or {}, deferred or {}
      if not deferred[key] then busyKeys[#busyKeys + 1], deferred[key] = key, {} end
      local other = name ~= 'acquire' and action ~= 'release' and action ~= 'withdraw'
      table.insert(deferred[key], { number = number, action = action, id = id, other = other })
      otherActions = otherActions or other
    end
  end
  first = last + 1
end
-- A lone operation gives its reply without the list around it, which is faster to read, unless the state is news.
if not busyKeys and count == 1 and replies[2] == RAN then return replies[3] end
if not busyKeys then return replies end
if given and next(given) then floor = floor + 1 end

--
-- The general path.
--
${LOCK_HASH}
${LOCK_RULES}
${LOCK_ACTIONS}
-- The operations that left work undone, and by channel the wake-ups to send.
local undone, wakeUps = {}, {}

local function parse(action)
  local name, ttl, limit, fixed, number, note, fixedId =
    string.match(action, '^(%a+) (%d+) (%d+) (%d) (%d+) (%S*) ?(.*)')
  if not name then return { name = action } end
  local op = { name = name, ttl = ttl + 0, limit = limit + 0, fixed = fixed == '1', note = note, fixedId = fixedId }
  if name == 'acquire' then op.queue = number == '1' else op.token = number + 0 end
  return op
end

-- Runs the operations on one key, which share one reading and one writing of it.
local function perform(name, operations)
  local ours = read(name, operations[1].id)
  for _, operation in ipairs(operations) do
    local number, op = operation.number, parse(operation.action)
    if ours then
      -- However much the batch has spent, every operation can make one hand-over.
      budget, unfinished = math.max(budget, 3), false
      dropEndedLeases()
      if operation.other then serveQueue(true) end
      replies[2 + number] = actions[op.name](operation.id, op)
      if unfinished then table.insert(undone, number) end
    elseif op.name == 'acquire' or op.name == 'inspect' then replies[2 + number] = { FOREIGN, call('PTTL', name) }
    else replies[2 + number] = GONE end
  end
  if not ours then return end
  write()
  -- Wake-ups are passed on only now, so that nobody is told of a grant whose write failed.
  for _, wakeUp in ipairs(lock.wakeUps) do
    local to, message = wakeUp[1], wakeUp[2]
    wakeUps[to] = wakeUps[to] or {}
    table.insert(wakeUps[to], message)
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
for to, messages in pairs(wakeUps) do
  local text = '[' .. table.concat(messages, ',') .. ']'
  -- Where PUBLISH is refused, waiters find their grants by asking.
  if to == channel then table.insert(replies, text)
  else try('PUBLISH', to, text) end
end
return replies
`);
