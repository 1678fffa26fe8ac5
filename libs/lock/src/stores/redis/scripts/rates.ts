import { RATE_WINDOW, SETTLED } from '../../../core/recipe-store.js';
import { Code, OPEN_BATCH, RUN_ACTIONS, script } from './script.js';

/** The first element of the reply to `count`. */
export const Verdict = { Refused: 0, Allowed: 1, Blocks: 2 } as const;

/** Counts calls against rate limits. */
export const RATES = script(`${OPEN_BATCH}${RUN_ACTIONS}
-- Each key is one limit's window: a sorted set with an entry for each unit of cost, scored in microseconds and named
-- after its call. Cost that would need too many entries is added up in the ledger, which is the set's last member.
-- The ledger is '#' and a packed list of times and amounts, oldest first, with one pair for each slot of the window.
-- An amount counts until its time, which is that of the latest call in it, has left the window.
-- A block is a second packed value after the list: the time at which it ends.
--
-- Action                          Does                                          Gives
--   count per limit cost blockFor   counts the call if there is room              { verdict, remaining, retryAfter, resetAfter }
--   uncount per cost                takes the call back                           OK
--   fold per                        moves a call to the ledger, in a full set     OK
--   fail per limit blockFor         moves a call to the ledger, and may block     1 if that started a block
--   settle per limit from to owed   changes the call's cost                       { cost, debt }
--   block per span                  refuses every call for that long              OK
--   inspect per                     nothing                                       { used, resetAfter, blockedFor }
--   reset                           forgets every call, and lifts a block         OK
--   expire per                      deletes the key if it has ended               how long it is still needed
local OK, REFUSED, ALLOWED, BLOCKS = ${Code.Ok}, ${Verdict.Refused}, ${Verdict.Allowed}, ${Verdict.Blocks}
local ENTRIES_MAX, ENTRIES_PER_CALL = ${RATE_WINDOW.entriesMax}, ${RATE_WINDOW.entriesPerCall}
local SLOTS = ${RATE_WINDOW.slots}
-- Entries that have left their window do no harm, so only one batch in eight spends a command on removing them.
local trims = micros % 8 == 0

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
  local ledger, blockEnd = cmsgpack.unpack(string.sub(member, 2))
  local first = 1
  while ledger[first] and ledger[first] <= window.start do first = first + 2 end
  if ledger[first] or (blockEnd or 0) > micros then
    window.member, window.ledger, window.blockEnd = member, { unpack(ledger, first) }, blockEnd or 0
    window.folded = amountUpTo(window.ledger, #window.ledger / 2)
  else
    call('ZREM', window.key, member)
  end
end

-- Reads a window once for the whole batch. 'live' counts the entries that are in it, and 'folded' is the ledger's
-- total. 'oldest' is the time of the first entry, for as long as that is known.
local function open(key, per)
  if windows[key] then return windows[key] end
  local start = micros - per * 1000
  local from = text[start + 1]
  local oldest = call('ZRANGEBYSCORE', key, from, '+inf', 'WITHSCORES', 'LIMIT', '0', '1')[2]
  local live = oldest and call('ZCOUNT', key, from, '+inf') or 0
  local last = oldest and call('ZRANGE', key, '-1', '-1')[1]
  local window = { key = key, start = start, live = live, folded = 0, blockEnd = 0, oldest = oldest or micros }
  if last and isLedger(last) then
    window.live, window.oldest = live - 1, nil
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

-- When nothing in the window will count any more. A debt has a time in the future.
local function endOf(window)
  local latest = window.ledger and window.ledger[#window.ledger - 1] or 0
  return math.max(math.max(latest, micros) + (micros - window.start), window.blockEnd)
end

local function setExpiry(window)
  if not expires then return call('PERSIST', window.key) end
  local span = window.ledger and endOf(window) - micros or micros - window.start
  call('PEXPIRE', window.key, text[math.ceil(span / 1000) + 1])
end

-- The ledger's score is the window's end, which keeps it last in the set for as long as anything in it counts.
local function saveLedger(window)
  window.ledger = window.ledger or {}
  local ledger, member = window.ledger, nil
  if window.blockEnd > micros then member = '#' .. cmsgpack.pack(ledger, window.blockEnd)
  elseif ledger[1] then member = '#' .. cmsgpack.pack(ledger) end
  -- The new ledger is added before the old is removed, since a key that is empty for a moment loses its expiry.
  if member then
    call('ZADD', window.key, endOf(window), member)
    if expires then setExpiry(window) end
  end
  if window.member and window.member ~= member then call('ZREM', window.key, window.member) end
end

local function block(window, span)
  window.blockEnd, unsaved[window.key] = math.max(window.blockEnd, micros + span * 1000), window
end

local function blockedFor(window)
  return window.blockEnd > micros and math.ceil((window.blockEnd - micros) / 1000) or 0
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
      local entries = call('ZCOUNT', window.key, window.start + 1, math.min(ledger[middle * 2 - 1], micros))
      if entries + amountUpTo(ledger, middle) >= amount then high = middle else low = middle + 1 end
    end
    time, amount = ledger[low * 2 - 1] or micros, amount - amountUpTo(ledger, low - 1)
  end
  if amount <= window.live then
    -- Counted from the end, since the set may begin with entries that have left the window.
    local rank = text[amount - 1 - window.live - (window.member and 1 or 0)]
    time = math.min(time, call('ZRANGE', window.key, rank, rank, 'WITHSCORES')[2] + 0)
  end
  return math.ceil((time - window.start) / 1000)
end

local function resetAfter(window)
  if window.live + window.folded == 0 then return 0 end
  return window.oldest and math.ceil((window.oldest - window.start) / 1000) or timeUntilFreed(window, 1)
end

local function countedAt(window, id)
  local time = tonumber(call('ZSCORE', window.key, id))
  return time and time > window.start and time
end

-- Counts a call, and gives whether it did. One that was sent twice counts once, unless it has left the window by now.
local function add(window, id, cost, time)
  local entries = math.min(cost, ENTRIES_PER_CALL)
  local key, score, first = window.key, text[time], 2
  -- A full Redis refuses only a script's first write, so the one that needs memory comes first.
  if call('ZADD', key, 'NX', score, id) == 0 then
    if countedAt(window, id) then return false end
    first = 1
  end
  for unit = first, entries do call('ZADD', key, score, entryName(id, unit)) end
  window.live = window.live + entries
  if cost > entries then enter(window, time, cost - entries) end
  if not window.tidy then
    if trims then call('ZREMRANGEBYSCORE', key, '-inf', text[window.start]) end
    setExpiry(window)
    window.tidy = true
  end
  return true
end

-- Removes a call's entries, and gives their time and number.
local function remove(window, id)
  local time, entries = countedAt(window, id), 0
  while time and call('ZREM', window.key, entryName(id, entries + 1)) == 1 do entries = entries + 1 end
  -- A set that has become empty is gone, and the next entry must set its expiry again.
  window.live, window.tidy, window.oldest = window.live - entries, false, nil
  return time, entries
end

local function takeBack(window, id, cost)
  local time, entries = remove(window, id)
  if time and cost > entries then enter(window, time, entries - cost) end
  return time
end

local function fold(window, id)
  local time, entries = remove(window, id)
  if time then enter(window, time, entries) end
  return time
end

-- The call whose limits are being counted, whether one has refused it, and the windows and costs that it has so far.
-- Taking those back here, in the same script call, keeps a refused call from being in any other's way.
local caller, refused, counted, costs, countedIn = nil, false, {}, {}, 0

function actions.count(key, id, per, limit, cost, blockFor)
  if id ~= caller then caller, refused, countedIn = id, false, 0 end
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
  elseif cost > 0 and not refused and add(window, id, cost, micros) then
    countedIn = countedIn + 1
    counted[countedIn], costs[countedIn] = window, cost
  end
  if surplus > 0 and (verdict == REFUSED or cost == 0) then retryAfter = timeUntilFreed(window, surplus) end
  if verdict == REFUSED then
    if blockFor > 0 and not blocked then
      block(window, blockFor)
      verdict = BLOCKS
    end
    for at = 1, countedIn do takeBack(counted[at], id, costs[at]) end
    refused, countedIn, retryAfter = true, 0, math.max(retryAfter, blockedFor(window))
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

-- The ledger then has the attempts that have failed, and the entries are those still in progress.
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

runActions(actions)
for _, window in pairs(unsaved) do saveLedger(window) end
return replies
`);
