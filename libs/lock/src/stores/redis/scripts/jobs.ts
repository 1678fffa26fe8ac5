import { Code, OPEN_BATCH, RUN_ACTIONS, script } from './script.js';

/** The script gives a turn's state, and stores a run's outcome, as its place in one of these lists. */
export const TURN_STATES = ['due', 'spent', 'passed', 'unconfirmed'] as const;
export const OUTCOMES = ['running', 'succeeded', 'failed'] as const;

/** Gives out the turns of run-once jobs, and records their runs. */
export const JOBS = script(`${OPEN_BATCH}${RUN_ACTIONS}
-- A job is a hash, whose fields are described in docs/maintainers/data-in-redis.md.
-- Its mark is the fields that describe the last
-- turn: id, tick, due, keep, at, per and unconfirmed. The other fields record the last run.
--
-- Action                             Does
--   turn per slack tick age takes    gives { state } for a call that came 'age' ago, and with 'takes' 1 takes a turn
--                                    that is DUE. If the turn is this id's or SPENT, the mark follows: its id, how
--                                    long it still counts, and its numbers as putBack takes them
--   confirm                          notes that the work starts, if this id took the turn
--   putBack confirmed numbers...     writes this id's mark again after a loss of data, unless there is a later one
--   giveBack                         makes the turn due again, if this id took it
--   record outcome age nextIn span   notes a run that started 'age' ago, for 'span'. A 'nextIn' of 0 changes nothing
--   inspect                          gives { run, owner, started, ended, outcome, next }, or {} if no run is on record
--   expire                           deletes the key if it has ended, and gives how long it is still needed
local OK, QUIET = ${Code.Ok}, ${Code.Quiet}
local DUE, SPENT = ${TURN_STATES.indexOf('due')}, ${TURN_STATES.indexOf('spent')}
local PASSED, UNCONFIRMED = ${TURN_STATES.indexOf('passed')}, ${TURN_STATES.indexOf('unconfirmed')}
local RUNNING = ${OUTCOMES.indexOf('running')}

local call, actions = redis.call, {}

local function read(key, ...)
  local names, fields = { ... }, {}
  for index, text in ipairs(call('HMGET', key, ...)) do
    local name = names[index]
    fields[name] = (name == 'id' or name == 'run' or name == 'unconfirmed') and text or tonumber(text) or 0
  end
  return fields
end

-- A mark counts against the calls that came before its 'keep' time. It is stored for one period more, since such a
-- call may reach Redis late.
local function forgottenAt(mark)
  return mark.keep + mark.per
end

local function endOf(key)
  local times = read(key, 'keep', 'per', 'until')
  return math.max(forgottenAt(times), times['until'])
end

local function keep(key)
  if expires then call('PEXPIRE', key, endOf(key) - now) else call('PERSIST', key) end
end

-- When the next turn is due. That is sooner than the mark says if the period has been shortened since the last turn.
local function dueOf(key, mark, per, slack)
  if per < mark.per then return math.min(mark.due, mark.at + per - slack) end
  if mark.due <= now + per then return mark.due end
  -- A mark of format 1 does not say when its turn was taken, so the new period counts from now.
  call('HSET', key, 'due', now + per - slack)
  return now + per - slack
end

local function readMark(key)
  return read(key, 'id', 'tick', 'due', 'keep', 'at', 'per', 'unconfirmed')
end

local function writeMark(key, id, tick, due, forget, at, per)
  call('HSET', key, 'id', id, 'tick', tick, 'due', due, 'keep', forget, 'at', at, 'per', per, 'unconfirmed', id)
  keep(key)
end

local function withMark(state, key)
  local mark = readMark(key)
  return { state, mark.id, mark.keep - now, mark.tick, mark.due, mark.keep, mark.at, mark.per }
end

-- The reply for a turn that another call has taken: UNCONFIRMED until that call says that its work starts.
local function taken(key, mark)
  return mark.unconfirmed == mark.id and { UNCONFIRMED } or withMark(SPENT, key)
end

function actions.turn(key, id, per, slack, tick, age, takes)
  if quiet then return QUIET end
  local mark = readMark(key)
  local remembered = forgottenAt(mark) > now
  -- A mark that is gone may have counted until one period ago. A call that is older than that is treated as if it
  -- came then, or it could take a turn that was already spent.
  local asked = now - (remembered and age or math.min(age, per))
  local due = asked + per - slack
  if remembered and mark.keep > asked then
    if mark.id == id then return withMark(DUE, key) end
    if tick > 0 and tick <= mark.tick then return tick == mark.tick and taken(key, mark) or { PASSED } end
    if tick == 0 then
      local wasDue = dueOf(key, mark, per, slack)
      if asked < wasDue then return taken(key, mark) end
      -- Counting from when it was due keeps early callers from shortening the period.
      due = math.max(due, wasDue + per)
    end
  end
  if takes == 0 then return { DUE } end
  local forget = tick > 0 and now + per + slack or math.max(due + slack, now + per)
  writeMark(key, id, tick, due, forget, asked, per)
  return withMark(DUE, key)
end

function actions.confirm(key, id)
  if call('HGET', key, 'unconfirmed') == id then call('HDEL', key, 'unconfirmed') end
  return OK
end

function actions.putBack(key, id, confirmed, tick, due, forget, at, per)
  local mark = readMark(key)
  local later = mark.keep <= now or tick > mark.tick or tick == mark.tick and at > mark.at
  if later and forget > now then
    -- A full Redis lets a script write once it has made a write that needs no memory.
    call('HDEL', key, '')
    writeMark(key, id, tick, due, forget, at, per)
  end
  return confirmed == 1 and actions.confirm(key, id) or OK
end

-- Only this tick becomes due again. Earlier ticks stay spent.
function actions.giveBack(key, id)
  local mark = read(key, 'id', 'tick')
  if mark.id ~= id then return OK end
  call('HDEL', key, 'at', 'per', 'unconfirmed')
  call('HSET', key, 'id', '', 'tick', math.max(mark.tick - 1, 0), 'due', 0)
  return OK
end

function actions.record(key, id, outcome, age, nextIn, span)
  local last, started = read(key, 'run', 'started', 'outcome', 'next', 'until'), now - age
  if last.run == id then
    if last.outcome ~= RUNNING then return OK end
    started = last.started
  elseif last.started > started and outcome ~= RUNNING then
    return OK
  end
  local owner = string.match(sender, '^%S+ (%S+)')
  call('HSET', key, 'run', id, 'owner', owner, 'started', started,
    'ended', outcome == RUNNING and 0 or now, 'outcome', outcome, 'next', nextIn > 0 and started + nextIn or last.next,
    'until', math.max(last['until'], now + span))
  keep(key)
  return OK
end

function actions.inspect(key)
  if read(key, 'until')['until'] <= now then return {} end
  return call('HMGET', key, 'run', 'owner', 'started', 'ended', 'outcome', 'next')
end

function actions.expire(key)
  local ends = endOf(key)
  if ends >= now then return ends - now + 1 end
  call('UNLINK', key)
  return 0
end

return runActions(actions)
`);
