import { DEFAULT_WAIT, OUT_OF_TOUCH, RESAVE_FOR } from '../../../core/time/time-limits.js';
import { Code, Mode, OPEN_BATCH, RUN_ACTIONS, script } from './script.js';

/** How many bytes of a result are given to a sender that may be getting many others at the same time. */
export const SHORT_READ = 4096;

/** How long a forgotten result's trace is kept: until the last save with its body has been queued, and is late. */
export const TRACE_KEPT = RESAVE_FOR + 2 * DEFAULT_WAIT;

/** Who saves a result: a runner under its lock, one that has lost its lock, or one that puts back what Redis has lost. */
export const Saver = { Holder: 0, Stale: 1, PutBack: 2 } as const;

/** Runs a batch of operations on remembered results. */
export const RESULTS = script(`${OPEN_BATCH}${RUN_ACTIONS}
-- A result is a string: the time at which it ends, a mark that says whether it is final or provisional, and its text,
-- which begins with the id of its run and a space. While it is being saved in pieces, it has the number of bytes saved
-- so far in place of the time, so every reader takes it for a result that ended long ago.
--
-- A forgotten result leaves a trace, so that neither its runner nor a stale one can save a result again: '0-', the
-- time at which the trace ends, a space, the run's id and a space. Every reader takes that for an ended result too.
--
-- Action                   Does
--   read most              gives a final result's beginning, or NONE. That is { up to 'most' bytes, the text's length }.
--                          In a quiet period it gives NONE, since the result may have been forgotten and brought back
--   readBeforeRun most     the same, but makes a provisional result final, and gives { the run's id } for a trace.
--                          It fails in a quiet period, and without any result while Redis is full
--   readPiece offset most  gives { that part of the text }, or NONE unless the result is of the run with this id
--   save keep saver        stores the operation's id as the text, and gives OK. It is final if the Saver holds the lock,
--                          or puts it back in a quiet period, and otherwise provisional. An earlier result stays, and
--                          its beginning is given, except that a final one replaces a provisional one.
--                          Gives NONE, and stores nothing, if a trace stands in its way
--   savePiece keep saver offset length
--                          the same for one part of a text of that length. The id is the run's, a space, and the part.
--                          Gives SAVE_WHOLE if pieces cannot be used, or NONE if the earlier ones are no longer there
--   inspect most           gives any result's { first 'most' bytes, length, time left }, or NONE
--   forget                 replaces a result by its trace and gives { its run's id }, or gives NONE. It publishes that
--                          id and the key on the channel that the operation's id names
--   forgetAgain            replaces the result by a trace, if it is of one of the runs that the id lists, newest first
--   makeWay                deletes the result or the trace, if it is of one of those runs
--   expire                 deletes the key if it has ended, and gives how long it is still needed
local OK, NONE, QUIET, SAVE_WHOLE = ${Code.Ok}, ${Code.Gone}, ${Code.Quiet}, ${Code.Contended}
local FINAL, PROVISIONAL, UNFINISHED = ' ', '?', '!'
local SHORT_READ, UNFINISHED_KEPT, TRACE_KEPT = ${SHORT_READ}, ${OUT_OF_TOUCH}, ${TRACE_KEPT}

local HEAD_MAX, recovering = '127', quiet and mode ~= '${Mode.Looking}'
local HOLDER, STALE, PUT_BACK = ${Saver.Holder}, ${Saver.Stale}, ${Saver.PutBack}

local call, actions = redis.call, {}

-- Gives the result's mark, the offset of its text and its time left, or nothing if it has ended.
local function resultIn(head)
  local ends, mark = string.match(head, '^(%d+)(.)')
  if ends and ends + 0 > now then return mark, #ends + 1, ends - now end
end

-- Gives the time that a trace has left, and its run's id, or nothing.
local function traceIn(head)
  local ends, run = string.match(head, '^0%-(%d+) (%S+) ')
  if ends and ends + 0 > now then return ends - now, run end
end

local function headAt(key)
  return call('GETRANGE', key, '0', HEAD_MAX)
end

local function find(key)
  return resultIn(headAt(key))
end

local function hasAt(key, offset, text)
  return call('GETRANGE', key, offset, offset + #text - 1) == text
end

local function beginning(key, start, most)
  local text = call('GETRANGE', key, start, start + most - 1)
  return { text, #text < most and #text or call('STRLEN', key) - start }
end

-- Gives the error with which a full Redis refuses a write, or false if there is room. Redis refuses nothing after a
-- script's first write, so every action that writes calls this first, and the answer is kept for the batch.
local refusal
local function noRoom(key)
  if refusal == nil then
    -- An empty SETRANGE changes nothing, but Redis treats it as a write that needs memory.
    local reply = redis.pcall('SETRANGE', key, 0, '')
    refusal = type(reply) == 'table' and reply.err
  end
  return refusal
end

-- A result whose work is done must be stored even if Redis is full. A script may then write once it has made a write
-- that needs no memory, even one that fails.
local function insistOnRoom(key)
  if noRoom(key) then redis.pcall('HDEL', key, '') end
end

function actions.read(key, _, most)
  local mark, start = find(key)
  return mark == FINAL and not recovering and beginning(key, start, most) or NONE
end

function actions.readBeforeRun(key, _, most)
  local head = headAt(key)
  local mark, start = resultIn(head)
  local _, forgotten = traceIn(head)
  -- In a quiet period a result may still be put back. On Cluster, the caller's lock may be on another shard.
  if quiet then return QUIET end
  if not mark then return noRoom(key) or forgotten and { forgotten } or NONE end
  if mark == PROVISIONAL then
    insistOnRoom(key)
    call('SETRANGE', key, start - 1, FINAL)
  end
  return beginning(key, start, most)
end

function actions.readPiece(key, runId, offset, most)
  local mark, start = find(key)
  if not mark or not hasAt(key, start, runId .. ' ') then return NONE end
  return { call('GETRANGE', key, start + offset, start + offset + most - 1) }
end

local function isStale(saver)
  return saver == STALE or saver == PUT_BACK and not quiet
end

-- Gives the reply to a save that must store nothing, or else nothing and the mark of the result that it replaces.
local function obstacle(key, text, saver)
  local head = headAt(key)
  local mark, start = resultIn(head)
  if mark == FINAL or mark == PROVISIONAL and isStale(saver) then return beginning(key, start, SHORT_READ) end
  local _, forgotten = traceIn(head)
  if forgotten and (saver ~= HOLDER or string.match(text, '^%S+') == forgotten) then return NONE end
  return nil, mark
end

local function headOf(keep, saver)
  return string.format('%.0f', now + keep) .. (isStale(saver) and PROVISIONAL or FINAL)
end

function actions.save(key, text, keep, saver)
  local reply = obstacle(key, text, saver)
  if reply then return reply end
  insistOnRoom(key)
  call('SET', key, headOf(keep, saver) .. text)
  if expires then call('PEXPIRE', key, keep) end
  return OK
end

function actions.savePiece(key, id, keep, saver, offset, length)
  local run, piece = string.match(id, '^(%S+ )(.*)')
  local head = headOf(keep, saver)
  local function unfinishedHead(saved) return string.format('%0' .. #head - 1 .. 'd', saved) .. UNFINISHED end
  if offset == 0 then
    local reply, mark = obstacle(key, run, saver)
    if reply then return reply end
    -- A provisional result must stay until its replacement is complete. And a runner that has lost its lock does not
    -- start over another's pieces, or the two could keep undoing each other's.
    if mark or saver ~= HOLDER and call('EXISTS', key) == 1 and not hasAt(key, #head, run) then return SAVE_WHOLE end
    insistOnRoom(key)
    -- Made at its full length, since Redis gives a string that grows up to twice the memory that it needs.
    call('DEL', key)
    call('SETRANGE', key, #head + length - 1, ' ')
  elseif hasAt(key, 0, unfinishedHead(offset) .. run) then insistOnRoom(key)
  else return NONE end
  local saved = offset + #piece
  call('SETRANGE', key, #head + offset, piece)
  call('SETRANGE', key, 0, saved < length and unfinishedHead(saved) or head)
  if expires then call('PEXPIRE', key, saved < length and UNFINISHED_KEPT or keep) end
  return OK
end

function actions.inspect(key, _, most)
  local mark, start, left = find(key)
  if not mark then return NONE end
  local text, length = unpack(beginning(key, start, most))
  return { text, length, left }
end

-- Gives the id of the run whose result the key has, or nothing.
local function runAt(key)
  local head = headAt(key)
  local mark, start = resultIn(head)
  return mark and string.match(head, '^%S+', start + 1)
end

local function leaveTrace(key, run)
  insistOnRoom(key)
  call('SET', key, string.format('0-%.0f %s ', now + TRACE_KEPT, run))
  if expires then call('PEXPIRE', key, TRACE_KEPT) end
end

function actions.forget(key, channel)
  local run = runAt(key)
  if not run then return recovering and QUIET or NONE end
  leaveTrace(key, run)
  -- A failover may lose the trace, so every instance remembers the run for a while.
  redis.pcall('PUBLISH', channel, run .. ' ' .. key)
  return { run }
end

local function isAmong(runs, run)
  return run and string.find(' ' .. runs .. ' ', ' ' .. run .. ' ', 1, true)
end

function actions.forgetAgain(key, runs)
  if isAmong(runs, runAt(key)) then leaveTrace(key, string.match(runs, '^%S+')) end
  return OK
end

function actions.makeWay(key, runs)
  if isAmong(runs, runAt(key) or select(2, traceIn(headAt(key)))) then
    insistOnRoom(key)
    call('UNLINK', key)
  end
  return OK
end

function actions.expire(key)
  local head = headAt(key)
  local left = select(3, resultIn(head)) or traceIn(head)
  if not left then call('UNLINK', key) end
  return left or 0
end

return runActions(actions)
`);

/** WAIT covers only what its own connection wrote, so this writes a result's first byte again. */
export const TOUCH_RESULT = script(`
-- Input:   the result's key, and the id of the run that the result must be from
-- Output:  1, or 0 if this server does not have that result
local key, runId = KEYS[1], ARGV[1]
local head = redis.call('GETRANGE', key, 0, 21 + #runId)
if string.match(head, '^%d+[ ?](%S+) ') ~= runId then return 0 end
-- A full Redis lets a script write once it has made a write that needs no memory, even one that fails.
redis.pcall('HDEL', key, '')
redis.call('SETRANGE', key, 0, string.sub(head, 1, 1))
return 1
`);
