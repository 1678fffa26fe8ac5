import { LOCK_RULES } from './lock-rules.js';
import { LOCK_STATE, SOLO, SOLO_BYTES } from './lock-state.js';
import { Batch, Code, eachOperation, errorText, PRELUDE, script } from './script.js';

/** One operation on a lock that only one claim has asked for, which is a hash of one field. Sets `reply` if it can. */
const SHORT_PATHS = `
    if deferred and deferred[key] then reply = nil
    elseif what == 'release' then
      if try('HDEL', key, id) == 1 then reply = ${Code.Ok} end
    elseif name == 'acquire' then
      if not quiet and try('EXISTS', key) == 0 then
        if given and given[key] == floor then floor, solo = floor + 1, nil end
        solo = solo or struct.pack('${SOLO}', 'solo1', now + ttl, floor, stamp) .. terms .. who
        call('HSET', key, id, solo)
        if expires then call('PEXPIRE', key, ttl) end
        if given then given[key] = floor end
        reply = floor
      end
    elseif name == 'renew' then
      local stored = try('HGET', key, id)
      if type(stored) == 'string' then
        local form, deadline, token, last = struct.unpack('${SOLO}', stored)
        if deadline > now and stamp >= last then
          local head = struct.pack('${SOLO}', form, now + ttl, token, stamp)
          call('HSET', key, id, head .. string.sub(stored, ${SOLO_BYTES + 1}))
          if expires then call('PEXPIRE', key, ttl) else call('PERSIST', key) end
          reply = ${Code.Ok}
        end
      end
    end`;

/**
 * Runs a batch of lock operations. The short paths come first and define no function, since Redis builds every
 * function anew on each call. It may run out of memory, where a refused renewal or release would do more harm
 * than a few more bytes.
 */
export const LOCKS = script(`#!lua flags=allow-oom
${PRELUDE}
-- An operation is 'release', 'evict', 'force', 'inspect', 'settle',
-- 'acquire TTL LIMIT FIXED QUEUE' or 'renew TTL LIMIT FIXED TOKEN'.
local try, stamp, who = redis.pcall, ARGV[1] + 0, string.sub(ARGV[5], 5)
-- The least token that may be given. It rises, since a batch can grant a key, delete it and grant it again.
local floor, given = micros, KEYS[2] and {}
-- What the short paths leave: the keys in order, and by key the operations on it.
local busy, deferred
${eachOperation(
  `local name, terms, ttl = string.match(what, '^(%a+) ((%d+) %d+ %d )')
  local solo`,
  `local reply
${SHORT_PATHS}
    replies[2 + number] = reply or ${Code.Again}
    if not reply then
      busy, deferred = busy or {}, deferred or {}
      if not deferred[key] then busy[#busy + 1], deferred[key] = key, {} end
      table.insert(deferred[key], { number, what, id })
    end`,
)}
-- A lone operation with nothing else to report gives just its reply, which both sides handle faster than a list.
if not busy then return (given or replies[2] ~= ${Batch.Ran}) and replies or replies[3] end

if given and next(given) then floor = floor + 1 end
local encode, decode, quietUntil = cmsgpack.pack, cmsgpack.unpack, 0
if quiet then quietUntil, who = string.match(ARGV[5], '^. (%d+) (.*)') end
local me, channel = string.match(who, '^(%S+) %S+ (.*)')
${LOCK_STATE}
${LOCK_RULES}
for _, name in ipairs(busy) do
  local ok, fault = pcall(perform, name, deferred[name])
  if not ok then
    for _, operation in ipairs(deferred[name]) do replies[2 + operation[1]] = ${errorText('fault')} end
  end
end
finish()
return replies
`);
