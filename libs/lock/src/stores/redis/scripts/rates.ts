import {
  ATTEMPT_RETRY,
  RATE_WINDOW,
  type RateVerdict,
  SETTLED,
} from '../../../core/contract/recipe-store.js';
import { RATE_WINDOWS } from './rate-window.js';
import { Code, OPEN_BATCH, RUN_ACTIONS, script } from './script.js';

const Verdict = { Refused: 0, Allowed: 1, Blocks: 2 } as const;

/** Reads the reply to `count`. */
export function readVerdict(reply: number | unknown[], limit: number): RateVerdict {
  if (typeof reply === 'number') {
    const remaining = reply % limit;
    return { allowed: true, remaining, retryAfter: 0, resetAfter: (reply - remaining) / limit };
  }
  const [code, remaining, retryAfter, resetAfter] = reply as number[];
  const verdict = { allowed: code === Verdict.Allowed, remaining, retryAfter, resetAfter };
  return code === Verdict.Blocks ? { ...verdict, blocks: true } : verdict;
}

/** Counts calls against rate limits. */
export const RATES = script(`${OPEN_BATCH}${RUN_ACTIONS}${RATE_WINDOWS}
-- Action                          Does                                          Gives
--   count per limit cost blockFor   counts the call if there is room              { verdict, remaining, retryAfter, resetAfter },
--         attemptSpan                                                             or resetAfter * limit + remaining
--   uncount per cost                takes the call back                           OK
--   fold per                        moves a call to the ledger, in a full set     OK
--   fail per limit blockFor         moves a call to the ledger, and may block     1 if that started a block
--   settle per limit from to owed   changes the call's cost                       { cost, debt }
--   block per span                  refuses every call for that long              OK
--   inspect per                     nothing                                       { used, resetAfter, blockedFor }
--   reset                           forgets every call, and lifts a block         OK
--   expire per                      deletes the key if it has ended               how long it is still needed
local OK, REFUSED, ALLOWED, BLOCKS = ${Code.Ok}, ${Verdict.Refused}, ${Verdict.Allowed}, ${Verdict.Blocks}
local ENTRIES_MAX, ATTEMPT_RETRY = ${RATE_WINDOW.entriesMax}, ${ATTEMPT_RETRY}
-- A whole number up to twice this is exact, in Lua and in JavaScript.
local EXACT_MAX = 2 ^ 52
local actions = {}

-- A full Redis refuses only a script's first write, and takes any after one that needs no memory, such as a removal.
-- So this write, which changes nothing, finds out first whether there is room to count calls.
local probe = redis.pcall('ZADD', KEYS[1], 'XX', '0', '')
local outOfMemory = type(probe) == 'table' and string.find(probe.err, 'OOM', 1, true) and probe

-- Most batches are calls with the same terms, which cost 1 and find room in a window with no ledger. This loop counts
-- them without a table or a protected call for each, which saves Redis over a tenth of its time. actions.count takes
-- over at the first call that is not so plain.
local function countPlainCalls(per, limit, last)
  if outOfMemory or per * limit >= EXACT_MAX then return end
  local keys, ids, byte, ceil = KEYS, ARGV, string.byte, math.ceil
  local time, start = text[micros], text[micros - per * 1000]
  for number = 1, last do
    local key, id, age = keys[number], ids[HEADER_LENGTH + number], 0
    -- The limits of one call share its id, and count together or not at all.
    if id == ids[HEADER_LENGTH + number + 1] then return end
    local live = call('ZCARD', key)
    if live > 0 then live = live - call('ZREMRANGEBYSCORE', key, '-inf', start) end
    if live > 0 then
      if live >= limit or byte(call('ZRANGE', key, '-1', '-1')[1]) == LEDGER_MARK then return end
      age = micros - call('ZRANGE', key, '0', '0', 'WITHSCORES')[2]
    end
    if age < 0 or call('ZADD', key, 'NX', time, id) == 0 then return end
    keepFor(key, per)
    replies[2 + number] = ceil(per - age / 1000) * limit + (limit - live - 1)
  end
end

-- These are given back if they succeed. An attempt that has ended otherwise is settled, or in the ledger.
local function attemptsInProgress(key, span)
  local attempts = 0
  for _, name in ipairs(call('ZRANGEBYSCORE', key, micros - span * 1000, micros)) do
    if string.sub(name, -1) ~= '${SETTLED}' then attempts = attempts + 1 end
  end
  return attempts
end

-- The call whose limits are being counted, whether one has refused it, and the window and cost of each count so far.
-- Taking those back here, in the same script call, keeps a refused call from being in any other's way.
local caller, refused, counted = nil, false, {}

function actions.count(key, id, per, limit, cost, blockFor, attemptSpan)
  if id ~= caller then caller, refused, counted = id, false, {} end
  local window, verdict, retryAfter = open(key, per), ALLOWED, 0
  local used = window.live + window.folded
  local surplus, blocked = used + math.max(cost, 1) - limit, window.blockEnd > micros
  if cost > 0 and (surplus > 0 or blocked) then
    -- A call that has been counted already needs no more room.
    local known = countedAt(window, id)
    if known then surplus = used - limit end
    if surplus > 0 or not known then verdict = REFUSED end
  elseif blocked then
    verdict = REFUSED
  elseif cost > 0 and not refused then
    if outOfMemory then error(outOfMemory) end
    if add(window, id, cost, micros) then counted[window] = cost end
  end
  if surplus > 0 and (verdict == REFUSED or cost == 0) then retryAfter = timeUntilFreed(window, surplus) end
  if verdict == REFUSED then
    if attemptSpan > 0 and attemptsInProgress(key, attemptSpan) >= surplus then
      retryAfter = math.min(retryAfter, ATTEMPT_RETRY)
    end
    if blockFor > 0 and not blocked then
      block(window, blockFor)
      verdict = BLOCKS
    end
    for other, amount in pairs(counted) do takeBack(other, id, amount) end
    refused, counted, retryAfter = true, {}, math.max(retryAfter, blockedFor(window))
  end
  local remaining = window.blockEnd > micros and 0 or math.max(limit - window.live - window.folded, 0)
  return { verdict, remaining, retryAfter, resetAfter(window) }
end

function actions.uncount(key, id, per, cost)
  takeBack(open(key, per), id, cost)
  return OK
end

function actions.fold(key, id, per)
  local window = open(key, per)
  if window.live > ENTRIES_MAX then fold(window, id) end
  return OK
end

-- The ledger then has the attempts that have failed, and only those lead to a block.
function actions.fail(key, id, per, limit, blockFor)
  local window = open(key, per)
  if not fold(window, id) or window.folded < limit or window.blockEnd > micros then return 0 end
  block(window, blockFor)
  return 1
end

-- 'owed' is the debt that the call's last settlement gave.
function actions.settle(key, id, per, limit, from, to, owed)
  local window, settled = open(key, per), id .. '${SETTLED}'
  -- One that is sent twice no longer knows its debt, which then stays counted whatever follows.
  if countedAt(window, settled) then return { to, 0 } end
  local time = takeBack(window, id, from - owed)
  if time and owed > 0 then
    enter(window, time + per * 1000, -owed)
    from = from - owed
  end
  -- The estimate has left the window, so only what it fell short by is still to be counted.
  if not time then time, from, to = micros, 0, to - from end
  if to <= 0 then return { 0, 0 } end
  local debt = math.max(math.min(window.live + window.folded + to - limit, to - from, to - 1), 0)
  add(window, settled, to - debt, time)
  if debt > 0 then enter(window, time + per * 1000, debt) end
  return { to, debt }
end

function actions.block(key, _, per, span)
  block(open(key, per), span)
  return OK
end

function actions.inspect(key, _, per)
  local window = open(key, per)
  return { window.live + window.folded, resetAfter(window), blockedFor(window) }
end

function actions.reset(key)
  call('UNLINK', key)
  windows[key], unsaved[key], caller = nil, nil, nil
  return OK
end

function actions.expire(key, _, per)
  local last, ends = call('ZRANGE', key, -2, -1, 'WITHSCORES'), 0
  for at = 1, #last, 2 do ends = math.max(ends, last[at + 1] / 1000 + (isLedger(last[at]) and 0 or per)) end
  if ends >= now then return math.ceil(ends - now) + 1 end
  return actions.reset(key)
end

local plainPer, plainLimit = string.match(ARGV[HEADER_LENGTH + count + 1], '^count (%d+) (%d+) 1 ')
-- After an error, actions.count meets it again, and makes it the reply to that call alone.
if plainPer then pcall(countPlainCalls, plainPer + 0, plainLimit + 0, ARGV[HEADER_LENGTH + count + 2] or count) end
runActions(actions)
for _, window in pairs(unsaved) do saveLedger(window) end
return replies
`);
