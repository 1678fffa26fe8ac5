import { LOCK_RULES } from './lock-rules.js';
import { LOCK_STATE } from './lock-state.js';
import { Code, EACH_OPERATION, PRELUDE, script } from './script.js';

/**
 * Runs a batch of lock operations. A lock that only one claim has asked for is a hash of one field, which the
 * short paths here handle. They matter: Redis builds every function of a script anew on each call.
 * It may run out of memory, where a refused renewal or release would do more harm than a few more bytes.
 */
export const LOCKS = script(`#!lua flags=allow-oom
${PRELUDE}
-- An operation is 'release', 'evict', 'force', 'inspect', 'settle',
-- 'acquire TTL LIMIT FIXED QUEUE' or 'renew TTL LIMIT FIXED TOKEN'.
local encode, decode, stamp = cmsgpack.pack, cmsgpack.unpack, ARGV[1] + 0
-- The least token that may be given. It rises above any token of a key that this batch deletes.
local floor, given, parsed = micros, {}, {}
-- Operations that follow each other on one key share one reading and one writing of it.
local openKey, general, closeKey, done

local function load()
  local quietUntil, who = string.match(ARGV[5], '^. (%d+) (.*)')
  local me, channel = string.match(who, '^(%S+) %S+ (.*)')
  ${LOCK_STATE}
  ${LOCK_RULES}
  return perform, close, finish
end

local function parse(what)
  local name, ttl, limit, fixed, last = string.match(what, '^(%a+) (%d+) (%d+) (%d) (%d+)')
  parsed[what] = name and { name = name, text = ttl, ttl = ttl + 0, limit = limit + 0, fixed = fixed == '1',
    queue = last == '1', token = last + 0, floor = 0, solo = '' } or { name = what }
  return parsed[what]
end

local function perform(key, what, id, number)
  if openKey then
    if key == openKey then return general(key, parsed[what] or parse(what), id, number) end
    closeKey()
  end
  if what == 'release' and redis.pcall('HDEL', key, id) == 1 then return ${Code.Ok} end
  local op = parsed[what] or parse(what)
  if op.name == 'acquire' and not quiet and call('EXISTS', key) == 0 then
    if given[key] == floor then floor = floor + 1 end
    if op.floor ~= floor then
      local who = string.sub(ARGV[5], 5)
      op.floor, op.solo = floor, encode('solo1', now + op.ttl, floor, op.limit, op.ttl, op.fixed, stamp, who)
    end
    call('HSET', key, id, op.solo)
    if expires then call('PEXPIRE', key, op.text) end
    given[key] = floor
    return floor
  end
  local solo = op.name == 'renew' and redis.pcall('HGET', key, id)
  if type(solo) == 'string' then
    local form, deadline, token, limit, ttl, fixed, last, who = decode(solo)
    if deadline > now and stamp >= last then
      call('HSET', key, id, encode(form, now + op.ttl, token, limit, ttl, fixed, stamp, who))
      if expires then call('PEXPIRE', key, op.text) else call('PERSIST', key) end
      return ${Code.Ok}
    end
  end
  if not general then general, closeKey, done = load() end
  if given[key] == floor then floor = floor + 1 end
  return general(key, op, id, number)
end
${EACH_OPERATION}
if done then done() end
return replies
`);
