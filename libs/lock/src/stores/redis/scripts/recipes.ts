import { Code, eachOperation, errorText, PRELUDE, script } from './script.js';

/** Runs a batch of rate-limit and run-once operations. Out of memory, Redis refuses it whole. */
export const RECIPES = script(`#!lua
${PRELUDE}
-- 'rate PER LIMIT 0' gives { allowed, remaining, retryAfter }; 'turn PER SLACK TICK' gives { whether to run };
-- 'sweep PER 0 0' deletes the key if it has expired, with PER 0 for a run-once key.
local operations = {}

local function keep(key, span)
  if expires then call('PEXPIRE', key, span) else call('PERSIST', key) end
end

-- A sorted set of the allowed calls' ids, by their time in microseconds.
function operations.rate(key, id, per, limit)
  local start = micros - per * 1000
  local old, all = call('ZCOUNT', key, '-inf', start), call('ZCARD', key)
  local used, counted = all - old, call('ZSCORE', key, id)
  -- A resend that comes after its own window counts anew.
  if not counted or counted + 0 <= start then
    if used >= limit then
      local at = call('ZRANGE', key, all - limit, all - limit, 'WITHSCORES')[2]
      return { 0, 0, math.ceil((at - start) / 1000) }
    end
    call('ZADD', key, micros, id)
    if counted then old = old - 1 end
    -- A few at a time, which is still faster than they are added.
    if old > 0 then call('ZREMRANGEBYRANK', key, 0, math.min(old, 16) - 1) end
    keep(key, per + 1)
    used = used + 1
  end
  return { 1, math.max(limit - used, 0), 0 }
end

-- A hash that marks the last run: its id, its tick, when the next is due, and when to forget it.
function operations.turn(key, id, per, slack, tick)
  local mark = call('HMGET', key, 'id', 'tick', 'due', 'keep')
  local due = now + per - slack
  if mark[1] and tonumber(mark[4]) > now then
    if mark[1] == id then return { 1 } end
    if (tick > 0 and tick <= tonumber(mark[2])) or (tick == 0 and now < tonumber(mark[3])) then return { 0 } end
    -- Counting from when it was due keeps early callers from shortening the period.
    if tick == 0 then due = math.max(due, mark[3] + per) end
  end
  local forget = tick > 0 and now + per + slack or due + slack
  call('HSET', key, 'id', id, 'tick', tick, 'due', due, 'keep', forget)
  keep(key, forget - now)
  return { 1 }
end

function operations.sweep(key, _, per)
  local last = per > 0 and call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]
  local forget = last and last / 1000 + per or per == 0 and tonumber(call('HGET', key, 'keep'))
  if forget and forget < now then call('UNLINK', key) end
  return ${Code.Ok}
end

if quiet then
  for number = 1, #KEYS do replies[2 + number] = ${Code.Quiet} end
  return replies
end
${eachOperation(
  `local name, per, second, third = string.match(what, '^(%a+) (%d+) (%d+) (%d+)')`,
  `local ok, outcome = pcall(operations[name], key, id, per + 0, second + 0, third + 0)
    replies[2 + number] = ok and outcome or ${errorText('outcome')}`,
)}
return replies
`);
