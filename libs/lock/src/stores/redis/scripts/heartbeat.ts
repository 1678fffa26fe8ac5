import { HEARTBEAT_GOOD_FOR, OUT_OF_TOUCH, QUIET_MIN } from '../../../core/time/time-limits.js';
import { script } from './script.js';

/** How often dead members are looked for. Release 0.2.0 also rewrites its entry only this often. */
const REFRESH = 5000;
/** How long after a heartbeat its sender believes that a member is idle. See recovery/idleness.ts. */
export const IDLE_GOOD_FOR = 4000;

/** Keeps a server's record: its epoch, its roster, and when its quiet period may end. */
export const HEARTBEAT = script(`
-- KEYS   the server's record, and its lease record
-- ARGV   the names and values of a Heartbeat (see recovery/heartbeat.ts), with 'm:<id>' for each remembered member,
--        and 'i:<id>' for each of those that is idle
-- Gives the names and values of a HeartbeatReply, or nothing if the record's epoch is not the expected one.
-- docs/maintainers/data-in-redis.md explains each stored field.
local QUIET_MIN, LEASE_MAX, REFRESH, IDLE_GOOD_FOR = ${QUIET_MIN}, ${OUT_OF_TOUCH}, ${REFRESH}, ${IDLE_GOOD_FOR}
-- A member's last lease can begin this long after the time in its entry, so pruning waits for this and the lease.
local PRUNE_MARGIN = REFRESH + ${HEARTBEAT_GOOD_FOR}
-- The list of instances that have left goes with every batch, so it is kept for an hour, and for a hundred of them.
local LEFT_KEPT, LEFT_LENGTH = 3600000, 1900
local SCAN_TURN, SCAN_REST = 5000, 60000
-- The fields of a record that describe its epoch, and the kind of each.
local EPOCH = {
  id = 'text', since = 'number', inherited = 'flag',
  run = 'text', replid = 'text', canary = 'text', slots = 'text',
  quiet = 'flag', floorUntil = 'number', overlapUntil = 'number', awaited = 'text', unsure = 'flag', witnessed = 'flag',
  version = 'number', prunedAt = 'number', droppedAt = 'number', left = 'text', recalled = 'text',
  scanWanted = 'flag', scanAt = 'number', cursor = 'text',
}

local call, record, leaseRecord, heartbeat = redis.call, KEYS[1], KEYS[2], {}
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
-- A full Redis lets a script write once it has made a write that needs no memory. A replica refuses this write.
call('HDEL', record, '')

local reply = { now = now }
-- How many members the quiet period waits for, by their longest lease.
local awaited = {}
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

-- 'read' is the version of the roster that the member has. Release 0.2.0 reads and writes only the first three words.
local function decodeMember(text)
  if not text then return nil end
  local longest, seenAt, flag, owner, read, idle = string.match(text, '^(%d+) (%d+) (%d) ?(%S*) ?(%d*) ?(%S*)')
  return {
    longest = longest + 0, seenAt = seenAt + 0, awaited = flag == '1',
    owner = owner, read = tonumber(read), idle = idle == 'idle',
  }
end

local function encodeMember(entry)
  local words = { entry.longest, textOf(entry.seenAt), textOf(entry.awaited), entry.owner or '', entry.read or 0 }
  return table.concat(words, ' ') .. (entry.idle and ' idle' or '')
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

-- Replaces the entry 'old' with 'new'. Either may be nil.
local function setMember(id, old, new)
  countAwaited(old, -1)
  countAwaited(new, 1)
  if new then call('HSET', record, 'm:' .. id, encodeMember(new)) else call('HDEL', record, 'm:' .. id) end
  local same = old and new and old.longest == new.longest and old.idle == new.idle
  if not same and (old or new) then epoch.version = epoch.version + 1 end
end

-- Inherited data may have claims of an instance that has shut down. The lock script drops those.
local function noteLeft(id)
  epoch.left = string.sub(epoch.left .. ' ' .. id, -LEFT_LENGTH)
end

-- Tells the other instances of the sender's longest lease. 0 says that the sender has left.
local function announce(longest)
  local words = { heartbeat.instance, longest, textOf(heartbeat.begin ~= nil), epoch.id, epoch.version }
  reply.publishRefused = type(redis.pcall('PUBLISH', heartbeat.channel, table.concat(words, ' '))) ~= 'number'
end

-- Begins a quiet epoch, which waits for every member of the roster that survived.
local function begin()
  local inherited = epoch.id ~= ''
  -- A snapshot may list instances that have left since, and which the sender therefore did not find on a later roster.
  -- But if a member has been pruned since, it may have been this one, which may have come back and taken a lock.
  local rememberedAt = tonumber(heartbeat.rememberedAt) or 0
  local outdatedBefore = epoch.since <= rememberedAt and rememberedAt or 0
  awaited = {}
  epoch = {
    id = heartbeat.begin, since = now, inherited = inherited,
    run = heartbeat.run, replid = heartbeat.replid, canary = heartbeat.canary,
    quiet = true, floorUntil = now + QUIET_MIN, overlapUntil = now, unsure = false, witnessed = false,
    version = 1, prunedAt = 0, droppedAt = epoch.droppedAt, left = epoch.left, recalled = '',
    scanWanted = inherited, scanAt = 0, cursor = '',
  }
  -- Release 0.2.0 reads these two fields, and must not take an earlier epoch's values for this one's.
  call('HDEL', record, 'overtaken', 'legacyUntil')
  for id, entry in pairs(allMembers()) do
    epoch.witnessed = epoch.witnessed or now - entry.seenAt < LEASE_MAX
    local left = epoch.droppedAt <= entry.seenAt and entry.seenAt < outdatedBefore and not heartbeat['m:' .. id]
    -- With a seenAt of 0, a member that does not come back is pruned as soon as the quiet period ends.
    local unseen = { longest = entry.longest, seenAt = 0, awaited = true, owner = entry.owner, idle = false }
    if left then
      call('HDEL', record, 'm:' .. id)
      noteLeft(id)
    else setMember(id, nil, unseen) end
  end
end

-- Makes the quiet period wait for the members that the sender remembers from the epoch before.
local function recall()
  epoch.recalled = heartbeat.recalled or epoch.recalled
  for name, longest in pairs(heartbeat) do
    local id = string.match(name, '^m:(.*)')
    local old = id and member(id)
    if id and (not old or old.awaited) then
      local entry = member(id) or { longest = 0, seenAt = 0, idle = false }
      entry.longest = math.max(entry.longest, longest)
      entry.awaited = entry.seenAt > 0 or not heartbeat['i:' .. id]
      setMember(id, old, entry)
    end
  end
  if heartbeat.coverage == 'unsure' then epoch.unsure = true else epoch.witnessed = true end
  -- The shortest quiet period exists for instances that nobody has heard of, and here there are none.
  if heartbeat.coverage == 'complete' then epoch.floorUntil = 0 end
end

local function join()
  local old = member(heartbeat.instance)
  reply.joined = not old
  -- It was taken to have left, because it missed the server whose roster the others remember.
  if not old then epoch.left = string.gsub(epoch.left, ' ' .. heartbeat.instance, '') end
  reply.awaited = epoch.quiet and heartbeat.restored ~= epoch.id
  -- Until the sender has put its leases back, a longer lease that it announced earlier may still be running.
  local longest = math.max(heartbeat.longest + 0, reply.awaited and old and old.longest or 0)
  local idle = heartbeat.idle ~= nil
  setMember(heartbeat.instance, old, {
    longest = longest, seenAt = now, awaited = reply.awaited,
    owner = heartbeat.owner, read = heartbeat.version, idle = idle,
  })
  if not old or old.longest < longest or old.idle ~= idle or heartbeat.begin then announce(longest) end
end

-- The oldest version of the roster from which another member may still believe that the sender is idle.
local function readByAll()
  -- Members that have not been seen in this epoch, and may have been pruned since, read their rosters before it.
  local unseenMayBelieve = now < epoch.overlapUntil + IDLE_GOOD_FOR
  if unseenMayBelieve and epoch.droppedAt >= epoch.since then return 0 end
  local oldest = epoch.version
  for id, entry in pairs(allMembers()) do
    if entry.seenAt == 0 and unseenMayBelieve then return 0 end
    local believes = id ~= heartbeat.instance and entry.read and now < entry.seenAt + IDLE_GOOD_FOR
    if believes then oldest = math.min(oldest, entry.read) end
  end
  return oldest
end

-- Removes dead members. The keys that they held may have no expiry, so a scan for those follows.
local function prune()
  if math.abs(now - epoch.prunedAt) < REFRESH then return end
  epoch.prunedAt = now
  for id, entry in pairs(allMembers()) do
    if now - entry.seenAt > entry.longest + PRUNE_MARGIN then
      setMember(id, entry, nil)
      epoch.scanWanted, epoch.droppedAt = true, now
    end
  end
end

-- Instances take turns at the scan, and each reports its cursor, so the scan ends even if they are short-lived.
local function shareScan()
  if heartbeat.scannedTo and epoch.cursor ~= '' then
    local ended = heartbeat.scannedTo == 'end'
    epoch.cursor, epoch.scanAt = ended and '' or heartbeat.scannedTo, ended and now + SCAN_REST or now
  end
  if not heartbeat.scans or now < epoch.scanAt then return end
  if epoch.scanWanted and epoch.cursor == '' then epoch.cursor, epoch.scanWanted = '0', false end
  if epoch.cursor ~= '' then reply.scanFrom, epoch.scanAt = epoch.cursor, now + SCAN_TURN end
end

--
-- The lease record: the longest lease that any instance has reported within the last minute
--

local function readLongest(field)
  local text = call('HGET', leaseRecord, field) or ''
  return tonumber(string.match(text, '"longest":(%d+)') or 0), tonumber(string.match(text, '"longestUntil":(%d+)') or 0)
end

-- Release 0.2.0 shares this hash. Unless a write is announced and ends in a space, it takes the writer for an instance
-- that is on no roster, and lengthens its quiet periods.
local function writeLongest(longest)
  call('HSET', leaseRecord, 'state1', string.format('{"longest":%.0f,"longestUntil":%.0f} ', longest, now + 2 * LEASE_MAX))
  redis.pcall('PUBLISH', heartbeat.leaseChannel, leaseRecord)
end

local function fleetLongest()
  local longest, keptUntil = readLongest('state1')
  local reported = math.max(heartbeat.fleetLongest + 0, heartbeat.begin and longest or 0)
  local due = now > keptUntil - (reported == longest and LEASE_MAX or 0)
  if reported > longest or due or heartbeat.begin then
    longest = reported
    writeLongest(longest)
  end
  -- Release 0.2.0 writes this field instead where its scripts may not run INFO.
  local other, otherUntil = readLongest('canary1')
  return math.min(math.max(longest, otherUntil > now and other or 0), LEASE_MAX)
end

--
-- The heartbeat
--

local function quietUntil()
  -- If every source of the roster may have missed a joiner, wait as if that joiner held the longest lease in use.
  local last = epoch.unsure and not epoch.witnessed and epoch.overlapUntil + reply.longest or 0
  for lease in pairs(awaited) do last = math.max(last, epoch.overlapUntil + lease) end
  return math.max(last, epoch.floorUntil)
end

if heartbeat.leaving then
  setMember(heartbeat.instance, member(heartbeat.instance), nil)
  if heartbeat.metLoss then noteLeft(heartbeat.instance) end
  announce(0)
  shareScan()
  return saveEpoch()
end

epoch.droppedAt = math.max(epoch.droppedAt, heartbeat.droppedAt or 0)
if heartbeat.begin then begin() end
if not epoch.inherited or now > epoch.since + LEFT_KEPT then epoch.left = '' end
if epoch.quiet then
  if heartbeat.coverage then recall() end
  epoch.overlapUntil = math.max(epoch.overlapUntil, epoch.since + heartbeat.overlap)
end
join()
epoch.slots = heartbeat.slots or ''
reply.longest = fleetLongest()

reply.quietUntil = epoch.quiet and quietUntil() or 0
-- A quiet period that has ended never starts again, since a latecomer's locks may have been granted to others by then.
local clockWentBack = now < epoch.since - LEASE_MAX
if epoch.quiet and (now >= reply.quietUntil or clockWentBack) then
  epoch.quiet, awaited, reply.quietUntil, reply.awaited = false, {}, 0, false
end
if not epoch.quiet then
  prune()
  shareScan()
end
if heartbeat.waking then reply.readByAll = readByAll() end
if heartbeat.version + 0 ~= epoch.version then
  for id, entry in pairs(allMembers()) do
    reply['m:' .. id], reply['i:' .. id] = entry.longest, entry.idle or nil
    -- Release 0.2.0 prunes without saying so, so any change to a roster that it shares may have been that.
    if entry.seenAt > 0 and not entry.read then epoch.droppedAt = now end
  end
end
saveEpoch()

-- Both tables have 'awaited'. The reply's flag comes later in the list, and is the one that the sender reads.
local flat = {}
for _, fields in ipairs({ epoch, reply }) do
  for name, value in pairs(fields) do flat[#flat + 1], flat[#flat + 2] = name, textOf(value) end
end
return flat
`);
