// The part of the rate limits' script that reads and writes one window.
import { RATE_WINDOW } from '../../../core/contract/recipe-store.js';

export const RATE_WINDOWS = `
-- Each key is one limit's window: a sorted set with an entry for each unit of cost, scored in microseconds and named
-- after its call. Cost that would need too many entries is added up in the ledger, which is the set's last member.
-- The ledger is '#' and a packed list of times and amounts, oldest first, with one pair for each slot of the window.
-- An amount counts until its time, which is that of the latest call in it, has left the window.
-- A block is a second packed value after the list: the time at which it ends.
local ENTRIES_PER_CALL, SLOTS = ${RATE_WINDOW.entriesPerCall}, ${RATE_WINDOW.slots}
local LEDGER_MARK, call = string.byte('#'), redis.call

-- Redis is slow to turn a number into an argument, and the same few come up all through a batch.
local text = setmetatable({}, { __index = function(known, number)
  known[number] = string.format('%.0f', number)
  return known[number]
end })

-- By key, the windows that this batch has opened, and those of them whose ledger is to be saved at its end.
local windows, unsaved = {}, {}

local function isLedger(member)
  return string.byte(member) == LEDGER_MARK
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

-- Removes the entries that have left a window, and keeps what it finds for the rest of the batch. 'live' counts the
-- entries, and 'folded' is the ledger's total.
local function open(key, per)
  if windows[key] then return windows[key] end
  local window = { key = key, start = micros - per * 1000, live = call('ZCARD', key), folded = 0, blockEnd = 0 }
  if window.live > 0 then window.live = window.live - call('ZREMRANGEBYSCORE', key, '-inf', text[window.start]) end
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

-- When nothing in the window will count any more. A debt has a time in the future.
local function endOf(window)
  local latest = window.ledger and window.ledger[#window.ledger - 1] or 0
  return math.max(math.max(latest, micros) + (micros - window.start), window.blockEnd)
end

local function keepFor(key, span)
  if expires then call('PEXPIRE', key, text[span + 1]) else call('PERSIST', key) end
end

local function setExpiry(window)
  keepFor(window.key, math.ceil((endOf(window) - micros) / 1000))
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
    local rank = text[amount - 1]
    time = math.min(time, call('ZRANGE', window.key, rank, rank, 'WITHSCORES')[2] + 0)
  end
  return math.ceil((time - window.start) / 1000)
end

local function resetAfter(window)
  return window.live + window.folded > 0 and timeUntilFreed(window, 1) or 0
end

local function countedAt(window, id)
  return tonumber(call('ZSCORE', window.key, id))
end

-- Counts a call, and gives whether it did. One that was sent twice counts once, unless it has left the window by now.
local function add(window, id, cost, time)
  local key, score, entries = window.key, text[time], math.min(cost, ENTRIES_PER_CALL)
  if call('ZADD', key, 'NX', score, id) == 0 then return false end
  for unit = 2, entries do call('ZADD', key, score, entryName(id, unit)) end
  window.live = window.live + entries
  if cost > entries then enter(window, time, cost - entries) end
  setExpiry(window)
  return true
end

-- Removes a call's entries, and gives their time and number.
local function remove(window, id)
  local time, entries = countedAt(window, id), 0
  while time and call('ZREM', window.key, entryName(id, entries + 1)) == 1 do entries = entries + 1 end
  window.live = window.live - entries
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
`;
