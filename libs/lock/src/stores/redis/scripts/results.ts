import { Code, OPEN_BATCH, RUN_ACTIONS, script } from './script.js';

/** Runs a batch of operations on remembered results. */
export const RESULTS = script(`${OPEN_BATCH}${RUN_ACTIONS}
-- A result is a string: the time at which it ends, a mark that says whether it is final or provisional, and its text.
--
-- Action              Does                                                      Gives
--   read              finds a final result                                      { text }, or NONE
--   readBeforeRun     the same, but makes a provisional result final first      { text }, NONE, or an error if there
--                                                                               is no result and Redis is full
--   save keep stale   stores the operation's id as the text, provisionally if   OK, or the earlier result as { text }
--                     'stale' is 1. An earlier result stays, except that a
--                     final one replaces a provisional one
--   expire            deletes the key if it has ended                           how long it is still needed
local OK, NONE = ${Code.Ok}, ${Code.Gone}
local FINAL, PROVISIONAL = ' ', '?'

local call, actions = redis.call, {}

local function timeLeft(key)
  return (tonumber(string.match(call('GETRANGE', key, 0, 20), '^%d+')) or 0) - now
end

-- Gives the result's text, its mark and the mark's offset, or nothing.
local function find(key)
  if timeLeft(key) <= 0 then return end
  local stored = call('GET', key)
  local at = string.find(stored, '%D')
  return string.sub(stored, at + 1), string.sub(stored, at, at), at - 1
end

function actions.read(key)
  local text, mark = find(key)
  return mark == FINAL and { text } or NONE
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

function actions.readBeforeRun(key)
  local text, mark, offset = find(key)
  if not text then return noRoom(key) or NONE end
  if mark == PROVISIONAL then
    -- A full Redis lets a script write once it has made a write that needs no memory, even one that fails.
    if noRoom(key) then redis.pcall('HDEL', key, '') end
    call('SETRANGE', key, offset, FINAL)
  end
  return { text }
end

function actions.save(key, text, keep, stale)
  local earlier, mark = find(key)
  if earlier and (mark == FINAL or stale == 1) then return { earlier } end
  noRoom(key)
  -- The work is done, so this must not fail. A full Redis lets a script write once it has deleted something.
  call('DEL', key)
  call('SET', key, string.format('%.0f', now + keep) .. (stale == 1 and PROVISIONAL or FINAL) .. text)
  if expires then call('PEXPIRE', key, keep) end
  return OK
end

function actions.expire(key)
  local left = timeLeft(key)
  if left <= 0 then call('UNLINK', key) end
  return math.max(left, 0)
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
