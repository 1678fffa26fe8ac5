import { createHash } from 'node:crypto';

export interface Script {
  readonly text: string;
  readonly sha: string;
}

export function script(text: string): Script {
  return { text, sha: createHash('sha1').update(text).digest('hex') };
}

/** The second element of a batch's reply. */
export const BatchState = { Ran: 0, Checked: 1, Late: 2, Changed: 3 } as const;

/** Replies to one operation. A grant is its token, and an error is its text. */
export const Code = { Ok: 0, Gone: -1, Forced: -2, Quiet: -3, Again: -4, Contended: -5 } as const;

/** The first element of a reply that is a list. */
export const Kind = { Queued: 1, Fresh: 2, Busy: 3, Adopted: 4, Foreign: -6 } as const;

/** What the sender knows of the server's state. Only the first two allow a grant. */
export const Mode = {
  Open: 'o',
  /** Open, so soon after a loss of data that holders may be left over from before it. */
  Recovered: 'g',
  Quiet: 'q',
  /** Quiet, and waiting for the sender to put its leases back. */
  Restoring: 'r',
  /** The sender takes no part in recovery, and only looks or revokes. */
  Looking: 'l',
} as const;

/** A Lua function, whole, with which every script for a batch of operations begins. */
export const OPEN_BATCH = `
-- KEYS[i]      the key of operation i. If ARGV[5] is set, one more follows: the record or the slot's seal
-- ARGV[1]      when the sender sent this, on its own clock; only echoed and compared
-- ARGV[2]      the time after which the batch must do nothing
-- ARGV[3]      the time until which ARGV[4] need not be checked again
-- ARGV[4]      the start of the master_replid that the sender knows, or '' if this is checked in another way
-- ARGV[5]      the id of the epoch that the sender knows, or '' likewise
-- ARGV[6]      e if keys may expire and p if not, the Mode's letter, a space, and the sender's id, owner and channel
-- ARGV[6 + i]  the id of operation i
-- Then pairs of an action and the last operation that has it. The last pair leaves that number out.
--
-- Gives the start of the reply, which is { now, state }, the number of operations, and the time in milliseconds
-- and in microseconds. If the batch must not run, it gives only the first.
local function openBatch()
  local RAN, CHECKED, LATE, CHANGED = 0, 1, 2, 3
  local time, count, state = redis.call('TIME'), #KEYS, RAN
  local micros = time[1] * 1000000 + time[2]
  local now = (micros - micros % 1000) / 1000
  if now > ARGV[2] + 0 then return { now, LATE } end
  if ARGV[5] ~= '' then
    if redis.call('HGET', KEYS[count], 'id') ~= ARGV[5] then return { now, CHANGED } end
    count = count - 1
  end
  if ARGV[4] ~= '' and (now > ARGV[3] + 0 or now < ARGV[3] - 1000) then
    local known = string.find(redis.call('INFO', 'replication'), 'master_replid:' .. ARGV[4], 1, true)
    if not known then return { now, CHANGED } end
    state = CHECKED
  end
  return { now, state }, count, now, micros
end
`;

/** A Lua function, whole, for the scripts whose actions are a name and some whole numbers. */
export const RUN_ACTIONS = `
-- Calls actions[name](key, id, numbers...) for each operation, and adds what it gives to the replies.
local function runActions(actions, replies, count)
  local first = 1
  for at = 7 + count, #ARGV, 2 do
    local action, numbers, last = actions[string.match(ARGV[at], '^%a+')], {}, ARGV[at + 1] or count
    for text in string.gmatch(ARGV[at], '%d+') do numbers[#numbers + 1] = text + 0 end
    for number = first, last do
      local ok, reply = pcall(action, KEYS[number], ARGV[6 + number], unpack(numbers))
      -- An error is one operation's reply, and does not fail the batch.
      replies[2 + number] = ok and reply or type(reply) == 'table' and reply.err or tostring(reply)
    end
    first = last + 1
  end
  return replies
end
`;
