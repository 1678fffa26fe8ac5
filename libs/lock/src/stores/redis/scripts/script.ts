// What the batch scripts share with each other and with TypeScript: their header, their codes and their main loop.
import { createHash } from 'node:crypto';
import { REPLID_GOOD_FOR } from '../../../core/time/time-limits.js';

export interface Script {
  readonly text: string;
  readonly sha: string;
}

export function script(text: string): Script {
  return { text, sha: createHash('sha1').update(text).digest('hex') };
}

/** The second element of a batch's reply. */
export const BatchState = {
  Ran: 0,
  /** It ran, after it had read the replication id and found it unchanged. */
  Checked: 1,
  /** It did nothing, because it arrived after its `notAfter`. */
  Late: 2,
  /** It did nothing, because the server is no longer in the epoch that the sender knows. */
  Changed: 3,
} as const;

/** Replies to one operation. A grant is its token, and an error is its text. */
export const Code = { Ok: 0, Gone: -1, Forced: -2, Quiet: -3, Again: -4, Contended: -5 } as const;

/** The first element of a reply that is a list. */
export const Kind = { Queued: 1, Joined: 2, Busy: 3, Adopted: 4, Foreign: -6 } as const;

/** What the sender knows of the server's state. Only the first two allow a grant. */
export const Mode = {
  Open: 'open',
  /** Open, on data from an earlier epoch, whose holders may have ended. `recoveredMode` adds what to look for. */
  Recovered: 'recovered',
  Quiet: 'quiet',
  /** Quiet, and waiting for the sender to put its leases back. */
  Restoring: 'restoring',
  /** The sender takes no part in recovery, and only looks or revokes. */
  Looking: 'looking',
} as const;

/** `since`: when the epoch began. `recent`: that was within two leases. `left`: instances that have shut down. */
export function recoveredMode(since: number, recent: boolean, left: string): string {
  return `${Mode.Recovered} ${since} ${Number(recent)}${left}`;
}

/** What an action can do with a lock in the same call. features/beside-lock.ts says what they mean. */
export const LockUse = { IfHeld: 'held', ThenRelease: 'release' } as const;

/** A `checkedUntil` that lies further ahead than this shows that the server's clock was set back. */
const CLOCK_SET_BACK = 100 * REPLID_GOOD_FOR;

/**
 * The Lua with which every batch script begins. It names the script's inputs, which `encodeBatch` writes, and ends
 * the script if the batch must not run.
 */
export const OPEN_BATCH = `
-- KEYS has the key of each operation. With an epochId, one more follows: the server's record or the slot's seal.
-- ARGV has the header, which Header in batch.ts describes; then the id of each operation; then pairs of an action and
-- the last operation that has it. The last pair leaves that number out.
local HEADER_LENGTH = 8
-- luacheck: push no unused
local sentAt, notAfter, checkedUntil, replid, epochId, expires, mode, sender = unpack(ARGV, 1, HEADER_LENGTH)
local quiet = mode == '${Mode.Quiet}' or mode == '${Mode.Restoring}' or mode == '${Mode.Looking}'
expires = expires == '1'
-- luacheck: pop

-- The number of operations, and the server's time in microseconds and milliseconds.
local count, clock = #KEYS, redis.call('TIME')
local micros = clock[1] * 1000000 + clock[2]
local now = (micros - micros % 1000) / 1000

-- The output: the time and the batch's state, to which the script adds the reply to each operation.
local RAN, CHECKED, LATE, CHANGED = ${BatchState.Ran}, ${BatchState.Checked}, ${BatchState.Late}, ${BatchState.Changed}
local replies = { now, RAN }
if now > notAfter + 0 then return { now, LATE } end
if epochId ~= '' then
  if redis.call('HGET', KEYS[count], 'id') ~= epochId then return { now, CHANGED } end
  count = count - 1
end
if replid ~= '' and (now > checkedUntil + 0 or now < checkedUntil - ${CLOCK_SET_BACK}) then
  local known = string.find(redis.call('INFO', 'replication'), 'master_replid:' .. replid, 1, true)
  if not known then return { now, CHANGED } end
  replies[2] = CHECKED
end
`;

/** The main loop of the scripts whose actions are a name and some whole numbers, such as `count 1000 5 1`. */
export const RUN_ACTIONS = `
-- Calls actions[name](key, id, numbers...) for each operation that has no reply yet, and adds what it gives.
--
-- An action that ends in '+held' or '+release' also has a lock. The locks and their claims' ids follow the operations'
-- keys and ids, and the last pair then has its number too. Only a lock's sole claim has a field under its plain id, so
-- a lock that others have asked for counts as not held, and is left for the lock script to release.
local function runActions(actions)
  local lock, releases = tonumber(ARGV[#ARGV]), {}
  for at = HEADER_LENGTH + count + 1, #ARGV, 2 do
    local text, last = ARGV[at], ARGV[at + 1] or count
    local action, numbers = actions[string.match(text, '^%a+')], {}
    for digits in string.gmatch(text, '%d+') do numbers[#numbers + 1] = digits + 0 end
    local use = lock and string.match(text, '%+(%a+)$')
    for number = #replies - 1, last do
      if use then lock = lock + 1 end
      local ok, reply = false, 'the lock is not held'
      if use ~= '${LockUse.IfHeld}' or type(redis.pcall('HGET', KEYS[lock], ARGV[HEADER_LENGTH + lock])) == 'string' then
        ok, reply = pcall(action, KEYS[number], ARGV[HEADER_LENGTH + number], unpack(numbers))
      end
      -- An error is one operation's reply, and does not fail the batch.
      if not ok then reply = type(reply) == 'table' and reply.err or tostring(reply)
      elseif use == '${LockUse.ThenRelease}' then releases[number] = lock end
      replies[2 + number] = reply
    end
  end
  -- Releases come last, since after any write a full Redis would no longer refuse the actions.
  for number, at in pairs(releases) do
    replies[2 + number] = { replies[2 + number], redis.pcall('HDEL', KEYS[at], ARGV[HEADER_LENGTH + at]) == 1 and 1 or 0 }
  end
  return replies
end
`;
