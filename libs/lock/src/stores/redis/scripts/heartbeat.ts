import { script } from './script.js';

/** Keeps a server's record: its epoch, who uses it, and when its quiet period may end. */
export const HEARTBEAT = script(`
-- KEYS     the server's record, and that of release 0.1.0
-- ARGV     the names and values of a Heartbeat (see heartbeat.ts), with 'm:<id>' for each member that it remembers
-- Gives the names and values of a Welcome, likewise, or nothing if the record's epoch is not the expected one.
local QUIET_MIN, LEASE_MAX = 2000, 30000
-- A member's entry is refreshed this often, and pruned when it has been unseen for its lease and the margin.
-- The margin is that interval, and the 10 s after a heartbeat for which an instance may take or renew a lease.
local REFRESH, PRUNE_MARGIN = 5000, 15000
local SCAN_TURN, SCAN_REST = 5000, 60000
-- The fields of a record that describe its epoch, and the kind of each.
local EPOCH = { id = 'text', run = 'text', replid = 'text', canary = 'text', slots = 'text', since = 'number',
  inherited = 'flag', overtaken = 'flag', quiet = 'flag', floorUntil = 'number', overlapUntil = 'number', awaited = 'text',
  unsure = 'flag', witnessed = 'flag', legacyUntil = 'number', version = 'number', prunedAt = 'number', recalled = 'text',
  scanWanted = 'flag', scanAt = 'number', cursor = 'text' }

local call, record, legacyRecord, heartbeat = redis.call, KEYS[1], KEYS[2], {}
for at = 1, #ARGV, 2 do heartbeat[ARGV[at]] = ARGV[at + 1] end
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local names, epoch, stored = {}, {}, {}
for name in pairs(EPOCH) do names[#names + 1] = name end
for index, text in ipairs(call('HMGET', record, unpack(names))) do
  local name = names[index]
  stored[name] = text
  if EPOCH[name] == 'flag' then epoch[name] = text == '1'
  elseif EPOCH[name] == 'number' then epoch[name] = tonumber(text or 0)
  else epoch[name] = text or '' end
end
if epoch.id ~= heartbeat.expected then return false end
-- A full Redis lets a script write once it has made a write that needs no memory. A replica refuses it.
call('HDEL', record, '')

-- How many members are awaited, by their longest lease.
local awaited, welcome = {}, { now = now }
for lease, total in string.gmatch(epoch.awaited, '(%d+)=(%d+)') do awaited[lease + 0] = total + 0 end

local function textOf(value)
  if type(value) == 'boolean' then return value and '1' or '0' end
  return type(value) == 'number' and string.format('%.0f', value) or value
end

local function saveEpoch()
  epoch.awaited = ''
  for lease, total in pairs(awaited) do epoch.awaited = epoch.awaited .. lease .. '=' .. total .. ' ' end
  for name, value in pairs(epoch) do
    if textOf(value) ~= stored[name] then call('HSET', record, name, textOf(value)) end
  end
end

--
-- The roster: a field for each instance
--

local function decodeMember(text)
  if not text then return nil end
  local longest, seenAt, flag = string.match(text, '^(%d+) (%d+) (%d)')
  return { longest = longest + 0, seenAt = seenAt + 0, awaited = flag == '1' }
end

local function member(id)
  return decodeMember(call('HGET', record, 'm:' .. id))
end

local function allMembers()
  local members, fields = {}, call('HGETALL', record)
  for at = 1, #fields, 2 do
    local id = string.match(fields[at], '^m:(.*)')
    if id then members[id] = decodeMember(fields[at + 1]) end
  end
  return members
end

local function countAwaited(entry, change)
  if not (entry and entry.awaited and epoch.quiet) then return end
  local total = (awaited[entry.longest] or 0) + change
  awaited[entry.longest] = total > 0 and total or nil
end

-- Replaces 'old' with 'new'. Either may be nil.
local function setMember(id, old, new)
  countAwaited(old, -1)
  countAwaited(new, 1)
  if not new then call('HDEL', record, 'm:' .. id)
  else call('HSET', record, 'm:' .. id, new.longest .. ' ' .. textOf(new.seenAt) .. ' ' .. textOf(new.awaited)) end
  if (old and old.longest) ~= (new and new.longest) then epoch.version = epoch.version + 1 end
end

-- A longest lease of 0 says that the instance has left.
local function announce(longest)
  local text = heartbeat.instance .. ' ' .. longest .. ' ' .. textOf(heartbeat.begin ~= nil) ..
    ' ' .. epoch.id .. ' ' .. epoch.version
  welcome.unannounced = type(redis.pcall('PUBLISH', heartbeat.channel, text)) ~= 'number'
end

local function begin()
  local inherited = epoch.id ~= ''
  awaited = {}
  epoch = { id = heartbeat.begin, run = heartbeat.run, replid = heartbeat.replid, canary = heartbeat.canary, since = now,
    inherited = inherited, quiet = not heartbeat.continues, floorUntil = now + QUIET_MIN, overlapUntil = now,
    unsure = false, witnessed = false, overtaken = false, legacyUntil = epoch.legacyUntil, version = 1, prunedAt = 0,
    scanWanted = inherited, scanAt = 0, cursor = '', recalled = '' }
  for id, entry in pairs(allMembers()) do
    epoch.witnessed = epoch.witnessed or now - entry.seenAt < LEASE_MAX
    -- Whoever is not seen in this epoch is pruned as soon as its quiet period has ended.
    setMember(id, nil, { longest = entry.longest, seenAt = 0, awaited = true })
  end
end

-- Adds what the instance remembers from the epoch before.
local function recall()
  epoch.recalled = heartbeat.recalled or epoch.recalled
  for name, longest in pairs(heartbeat) do
    local id = string.match(name, '^m:(.*)')
    local old = id and member(id)
    if id and (not old or (old.awaited and old.longest < longest + 0)) then
      setMember(id, old, { longest = longest + 0, seenAt = old and old.seenAt or 0, awaited = true })
    end
  end
  if heartbeat.overtaken then epoch.overtaken = true end
  if heartbeat.heardOfLegacy then epoch.legacyUntil = math.max(epoch.legacyUntil, now) end
  if heartbeat.heard == 'unsure' then epoch.unsure = true else epoch.witnessed = true end
  if heartbeat.heard == 'all' then epoch.floorUntil = 0 end
end

local function join()
  local old = member(heartbeat.instance)
  welcome.joined = not old
  welcome.awaited = epoch.quiet and heartbeat.restored ~= epoch.id
  -- What it had announced may still be in use, if the epoch has only just begun.
  local longest = math.max(heartbeat.longest + 0, welcome.awaited and old and old.longest or 0)
  if not old or old.longest ~= longest or old.awaited ~= welcome.awaited or math.abs(now - old.seenAt) > REFRESH then
    setMember(heartbeat.instance, old, { longest = longest, seenAt = now, awaited = welcome.awaited })
  end
  if not old or old.longest < longest or heartbeat.begin then announce(longest) end
end

-- What a dead instance held may have no expiry, so a scan follows.
local function prune()
  if math.abs(now - epoch.prunedAt) < REFRESH then return end
  epoch.prunedAt = now
  for id, entry in pairs(allMembers()) do
    if now - entry.seenAt > entry.longest + PRUNE_MARGIN then
      setMember(id, entry, nil)
      epoch.scanWanted = true
    end
  end
  if epoch.legacyUntil > 0 and now > epoch.legacyUntil then
    epoch.legacyUntil, epoch.scanWanted = 0, true
  end
end

-- Instances take turns, and each reports how far it got, so the scan ends however short their lives are.
local function shareScan()
  if heartbeat.scannedTo and epoch.cursor ~= '' then
    local ended = heartbeat.scannedTo == 'end'
    epoch.cursor, epoch.scanAt = ended and '' or heartbeat.scannedTo, ended and now + SCAN_REST or now
  end
  if not heartbeat.scans or now < epoch.scanAt then return end
  if epoch.scanWanted and epoch.cursor == '' then epoch.cursor, epoch.scanWanted = '0', false end
  if epoch.cursor ~= '' then welcome.scanFrom, epoch.scanAt = epoch.cursor, now + SCAN_TURN end
end

--
-- Release 0.1.0 is on no roster, and keeps its own account of the epoch, as JSON in one of two fields.
-- We end that text with a space, and give it a quiet period that has run out, which the release always
-- writes back. So a text without the space shows that the release is here.
--

local function readLegacy(field)
  local text = call('HGET', legacyRecord, field) or ' '
  local function number(name) return tonumber(string.match(text, '"' .. name .. '":(%d+)') or 0) end
  -- Redis reports each write here to every instance, so a release that was seen just now is left alone.
  local legacyUntil = now + LEASE_MAX + PRUNE_MARGIN
  local rewritten = string.sub(text, -1) ~= ' ' and epoch.legacyUntil < legacyUntil - REFRESH
  if rewritten then epoch.legacyUntil = legacyUntil end
  return { text = text, rewritten = rewritten, longest = number('longest'), longestUntil = number('longestUntil'),
    overlapUntil = number('overlapUntil'), sweptAt = number('sweptAt') }
end

local function writeLegacy(state)
  local sighted, quiet = heartbeat.legacyField == 'state1', epoch.quiet
  -- The release does not wait for those on the roster, so it is given the longest wait.
  local ends = quiet and math.max(welcome.quietUntil, epoch.overlapUntil + welcome.longest) or 1
  local text = string.format(
    '{"history":{"run":"%s","replid":"%s","since":%.0f,"overlapUntil":%.0f,"quietUntil":%.0f},' ..
    '"longest":%.0f,"longestUntil":%.0f,"sweptAt":%.0f} ',
    sighted and epoch.run or epoch.canary, sighted and epoch.replid or '', quiet and epoch.since or 0,
    quiet and state.overlapUntil or 0, ends, state.longest, state.longestUntil, state.sweptAt)
  if text == state.text then return end
  call('HSET', legacyRecord, heartbeat.legacyField, text)
  -- So that nobody takes this write for the release's. See legacy-watch.ts.
  if epoch.legacyUntil == 0 then redis.pcall('PUBLISH', heartbeat.legacyChannel, legacyRecord) end
end

-- Keeps the longest lease that any instance has reported within the last minute. Gives whether it changed.
local function reportLongest(state)
  local reported = math.max(heartbeat.longest, heartbeat.heardLongest or 0, heartbeat.begin and state.longest or 0)
  local ending = now > state.longestUntil - (reported == state.longest and LEASE_MAX or 0)
  if reported <= state.longest and not ending and not heartbeat.begin then return false end
  state.longest, state.longestUntil = reported, now + 2 * LEASE_MAX
  return true
end

--
-- The heartbeat
--

local function quietUntil()
  local unlisted = epoch.legacyUntil > 0 or (epoch.unsure and not epoch.witnessed)
  local last = unlisted and epoch.overlapUntil + welcome.longest or 0
  for lease in pairs(awaited) do last = math.max(last, epoch.overlapUntil + lease) end
  return math.max(last, epoch.floorUntil)
end

if heartbeat.leaving then
  setMember(heartbeat.instance, member(heartbeat.instance), nil)
  announce(0)
  shareScan()
  return saveEpoch()
end

if heartbeat.begin then begin() end
local wasQuiet = epoch.quiet
if epoch.quiet then
  if heartbeat.heard then recall() end
  epoch.overlapUntil = math.max(epoch.overlapUntil, epoch.since + heartbeat.overlap)
end
join()
epoch.slots = heartbeat.slots or ''

local otherField = heartbeat.legacyField == 'state1' and 'canary1' or 'state1'
local state, other = readLegacy(heartbeat.legacyField), readLegacy(otherField)
if other.rewritten then
  call('HSET', legacyRecord, otherField, string.gsub(other.text, '"quietUntil":0', '"quietUntil":1') .. ' ')
end
local lengthened = reportLongest(state)
welcome.longest = math.min(math.max(state.longest, other.longestUntil > now and other.longest or 0), LEASE_MAX)

welcome.quietUntil = epoch.quiet and quietUntil() or 0
-- Once it has ended it never starts again, for others may have been granted what a latecomer holds.
if epoch.quiet and (now >= welcome.quietUntil or now < epoch.since - LEASE_MAX) then
  epoch.quiet, awaited, welcome.quietUntil, welcome.awaited = false, {}, 0, false
end
if not epoch.quiet then
  prune()
  shareScan()
end
if wasQuiet or state.rewritten or lengthened then writeLegacy(state) end
saveEpoch()

if heartbeat.version + 0 ~= epoch.version then
  for id, entry in pairs(allMembers()) do welcome['m:' .. id] = entry.longest end
end
local reply = {}
for _, fields in ipairs({ epoch, welcome }) do
  for name, value in pairs(fields) do reply[#reply + 1], reply[#reply + 2] = name, textOf(value) end
end
return reply
`);
