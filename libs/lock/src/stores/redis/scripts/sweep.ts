import { Code, OPEN_BATCH, RUN_ACTIONS, script } from './script.js';

/** Keeps the index of keys that have no expiry. */
export const SWEEP = script(`${OPEN_BATCH}${RUN_ACTIONS}
-- The key is the index: a sorted set of names, scored by the time at which to look at them. An operation's id is a name.
--
-- Action               Does                                                     Gives
--   note span          adds the name, to be looked at after 'span'              OK
--   take most hold     hides up to 'most' names that are due for 'hold'         { time until the next is due, mark, names }
--   finish mark span   removes a name that was taken, or puts it off by 'span'  OK
local OK = ${Code.Ok}

local call, actions = redis.call, {}

-- Clean-up must work when Redis is full. A script may then write once it has made a write that needs no memory,
-- which is what each ZREM of the empty name is for.
function actions.note(index, name, span)
  call('ZREM', index, '')
  call('ZADD', index, now + span, name)
  return OK
end

function actions.take(index, _, most, hold)
  call('ZREM', index, '')
  local names = call('ZRANGEBYSCORE', index, '-inf', now, 'LIMIT', 0, most)
  for _, name in ipairs(names) do call('ZADD', index, now + hold, name) end
  local due = call('ZRANGE', index, 0, 0, 'WITHSCORES')[2]
  return { due and math.max(due - now, 0) or -1, now + hold, names }
end

-- The mark is the score that 'take' gave the name. If the score has changed, the name was noted again, and must stay.
function actions.finish(index, name, mark, span)
  if tonumber(call('ZSCORE', index, name)) ~= mark then return OK end
  call('ZREM', index, name)
  if span > 0 then call('ZADD', index, now + span, name) end
  return OK
end

return runActions(actions)
`);
