import { RATE_WINDOW } from '../../../core/recipe-store.js';
import { Code, OPEN_BATCH, RUN_ACTIONS, script } from './script.js';

/** Counts calls against rate limits. */
export const RATES = script(`${OPEN_BATCH}${RUN_ACTIONS}
-- Each key is one limit's window: a sorted set with an entry for each unit of cost, scored in microseconds and named
-- after its call. Cost that would need too many entries is added up in the ledger, which is the set's last member.
-- The ledger is '#' and a packed list of times and amounts, oldest first, with one pair for each slot of the window.
-- An amount counts until its time, which is that of the latest call in it, has left the window.
--
-- Action                   Does                                                            Gives
--   count per limit cost   counts the call if there is room                                { remaining, retryAfter, resetAfter }
--   uncount per cost       takes the call back                                             OK
--   fold per               moves the call's entries to the ledger, if there are too many   OK
--   reset                  forgets every call                                              OK
--   expire per             deletes the key if it has ended                                 how long it is still needed
local OK = ${Code.Ok}
local ENTRIES_MAX, ENTRIES_PER_CALL = ${RATE_WINDOW.entriesMax}, ${RATE_WINDOW.entriesPerCall}
local SLOTS, TRIM_STEP = ${RATE_WINDOW.slots}, 16

local call, actions = redis.call, {}

-- Redis is slow to turn a number into an argument, and the same few come up all through a batch.
local text = setmetatable({}, { __index = function(known, number)
  known[number] = string.format('%.0f', number)
  return known[number]
end })

-- By key, the windows that this batch has opened, and those of them whose ledger is to be saved at its end.
local windows, unsaved = {}, {}

local function isLedger(member)
  return string.sub(member, 1, 1) == '#'
end

local function entryName(id, unit)
  return unit == 1 and id or id .. '+' .. unit
end

local function amountUpTo(ledger, pair)
  local total = 0
  for at = 2, pair * 2, 2 do total = total + ledger[at] end
  return total
end

local function readLedger(window, member)
  local ledger, first = cmsgpack.unpack(string.sub(member, 2)), 1
  while ledger[first] and ledger[first] <= window.start do first = first + 2 end
  if ledger[first] then
    window.member, window.ledger = member, { unpack(ledger, first) }
    window.folded = amountUpTo(window.ledger, #window.ledger / 2)
  else
    call('ZREM', window.key, member)
  end
end

-- Reads a window once for the whole batch. 'old' counts the entries that have left the window, 'live' those that
-- are in it, and 'folded' is the ledger's total.
local function open(key, per)
  if windows[key] then return windows[key] end
  local start = micros - per * 1000
  local old = call('ZCOUNT', key, '-inf', text[start])
  local window = { key = key, start = start, old = old, live = call('ZCARD', key) - old, folded = 0 }
  local last = window.live > 0 and call('ZRANGE', key, '-1', '-1')[1]
  if last and isLedger(last) then
    window.live = window.live - 1
    readLedger(window, last)
  end
  windows[key] = window
  return window
end

-- Adds to the amount of the slot that has this time. A negative amount takes away.
local function enter(window, time, amount)
  local ledger, width = window.ledger or {}, (micros - window.start) / SLOTS
  local slot, at = math.floor(time / width), #ledger - 1
  while at > 0 and math.floor(ledger[at] / width) > slot do at = at - 2 end
  if at > 0 and math.floor(ledger[at] / width) == slot then
    ledger[at], ledger[at + 1] = math.max(ledger[at], time), ledger[at + 1] + amount
    if ledger[at + 1] <= 0 then for _ = 1, 2 do table.remove(ledger, at) end end
  elseif amount > 0 then
    table.insert(ledger, at + 2, amount)
    table.insert(ledger, at + 2, time)
  end
  window.ledger, window.folded, unsaved[window.key] = ledger, amountUpTo(ledger, #ledger / 2), window
end

-- The ledger's score is one window ahead, which keeps it last in the set for as long as anything in it counts.
local function saveLedger(window)
  local member = window.ledger[1] and '#' .. cmsgpack.pack(window.ledger)
  -- The new ledger is added before the old is removed, since a key that is empty for a moment loses its expiry.
  if member then call('ZADD', window.key, micros + (micros - window.start), member) end
  if window.member and window.member ~= member then call('ZREM', window.key, window.member) end
end

-- Milliseconds until this amount has left the window, or the whole window if it has less.
local function timeUntilFreed(window, amount)
  local ledger, time = window.ledger, micros
  if ledger then
    -- A binary search for the first of the ledger's pairs by whose time enough has left, entries included.
    -- The entries before that pair may be enough without it, which the step below finds.
    local low, high = 1, math.min(#ledger / 2, amount) + 1
    while low < high do
      local middle = math.floor((low + high) / 2)
      local entries = call('ZCOUNT', window.key, window.start + 1, ledger[middle * 2 - 1])
      if entries + amountUpTo(ledger, middle) >= amount then high = middle else low = middle + 1 end
    end
    time, amount = ledger[low * 2 - 1] or micros, amount - amountUpTo(ledger, low - 1)
  end
  if amount <= window.live then
    local rank = text[window.old + amount - 1]
    time = math.min(time, call('ZRANGE', window.key, rank, rank, 'WITHSCORES')[2] + 0)
  end
  return math.ceil((time - window.start) / 1000)
end

-- Removes entries that have left the window: only a few for each call, to keep it short, but more than it added.
local function trim(window, added)
  local dropped = math.min(window.old, added + TRIM_STEP)
  if dropped == 0 then return end
  call('ZREMRANGEBYRANK', window.key, '0', text[dropped - 1])
  window.old = window.old - dropped
end

local function countedAt(window, id)
  local time = tonumber(call('ZSCORE', window.key, id))
  return time and time > window.start and time
end

-- Counts a call. If it was sent twice, it counts once, unless its first entries have left the window by now.
local function add(window, id, cost)
  local entries = math.min(cost, ENTRIES_PER_CALL)
  local key, score, first = window.key, text[micros], 2
  -- A full Redis refuses only a script's first write, so the one that needs memory comes first.
  if call('ZADD', key, 'NX', score, id) == 0 then
    if countedAt(window, id) then return end
    first = 1
  end
  for unit = first, entries do
    -- ZADD gives 0 if it replaced an entry, which can only be one of this call's that had left the window.
    window.old = window.old - 1 + call('ZADD', key, score, entryName(id, unit))
  end
  window.live = window.live + entries
  if cost > entries then enter(window, micros, cost - entries) end
  trim(window, entries)
end

-- Removes a call's entries, and gives their time and number.
local function remove(window, id)
  local time, entries = countedAt(window, id), 0
  while time and call('ZREM', window.key, entryName(id, entries + 1)) == 1 do entries = entries + 1 end
  window.live = window.live - entries
  return time, entries
end

function actions.count(key, id, per, limit, cost)
  local window, retryAfter = open(key, per), 0
  local surplus = window.live + window.folded + cost - limit
  if cost > 0 and surplus <= 0 then
    add(window, id, cost)
    if expires then call('PEXPIRE', key, text[per + 1]) else call('PERSIST', key) end
  elseif cost > 0 and not countedAt(window, id) then
    retryAfter = timeUntilFreed(window, surplus)
  end
  local used = window.live + window.folded
  return { math.max(limit - used, 0), retryAfter, used > 0 and timeUntilFreed(window, 1) or 0 }
end

function actions.uncount(key, id, per, cost)
  local window = open(key, per)
  local time, entries = remove(window, id)
  if time and cost > entries then enter(window, time, entries - cost) end
  return OK
end

function actions.fold(key, id, per)
  local window = open(key, per)
  if window.live <= ENTRIES_MAX then return OK end
  local time, entries = remove(window, id)
  if time then enter(window, time, entries) end
  return OK
end

function actions.reset(key)
  call('UNLINK', key)
  windows[key], unsaved[key] = nil, nil
  return OK
end

function actions.expire(key, _, per)
  local last, ends = call('ZRANGE', key, -2, -1, 'WITHSCORES'), 0
  for at = 1, #last, 2 do ends = math.max(ends, last[at + 1] / 1000 + (isLedger(last[at]) and 0 or per)) end
  if ends >= now then return math.ceil(ends - now) + 1 end
  return actions.reset(key)
end

runActions(actions)
for _, window in pairs(unsaved) do saveLedger(window) end
return replies
`);
