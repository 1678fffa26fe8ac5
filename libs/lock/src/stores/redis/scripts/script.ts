import { createHash } from 'node:crypto';

export interface Script {
  readonly text: string;
  readonly sha: string;
}

export function script(text: string): Script {
  return { text, sha: createHash('sha1').update(text).digest('hex') };
}

/** The second element of a batch's reply. */
export const Batch = { Ran: 0, Checked: 1, Late: 2, Changed: 3 } as const;

/** Replies to one operation. A grant is its token, an error is its text, and `Foreign` comes with a PTTL. */
export const Code = {
  Ok: 0,
  Gone: -1,
  Forced: -2,
  Quiet: -3,
  Again: -4,
  Contended: -5,
  Foreign: -6,
} as const;

/** The first element of a reply that also carries a time. */
export const Wait = { Queued: 1, Fresh: 2, Busy: 3 } as const;

/** Opens every script that runs a batch of operations. */
export const PRELUDE = `
-- KEYS[i] is the key of operation i, and ARGV[5 + i] its claim id. After the ids come pairs of what to do
-- and the last operation to do it for; the last pair leaves that number out.
-- ARGV[1]  when the client sent this, on its own clock; only echoed and compared
-- ARGV[2]  the time after which the client will have given up on this batch
-- ARGV[3]  the time until which the server's history need not be checked again
-- ARGV[4]  the start of the master_replid that the client knows, or '' if it may not read INFO
-- ARGV[5]  flags (e: keys may expire, p: they must not), the end of the quiet period (0 if none),
--          and the client's id, owner and channel
-- Gives { now, state, reply 1, ..., reply n }, then the number of each operation that left work undone,
-- and the sender's own wake-ups as text.
local call, KEYS, ARGV = redis.call, KEYS, ARGV
local time = call('TIME')
local micros = time[1] * 1000000 + time[2]
local now = (micros - micros % 1000) / 1000
local replies = { now, ${Batch.Ran} }
if now > ARGV[2] + 0 then return { now, ${Batch.Late} } end
if now > ARGV[3] + 0 or now < ARGV[3] - 1000 then
  local info = ARGV[4] ~= '' and call('INFO', 'replication')
  if info and not string.find(info, 'master_replid:' .. ARGV[4], 1, true) then return { now, ${Batch.Changed} } end
  replies[2] = ${Batch.Checked}
end
local mode, _, quietDigit = string.byte(ARGV[5], 1, 3)
local expires, quiet = mode == 101, quietDigit ~= 48
`;

/** Lua that runs `once` for each `what`, and then `body` for each `number`, `key` and `id` that it is to be done for. */
export function eachOperation(once: string, body: string): string {
  return `
local first = 1
for at = 6 + #KEYS, #ARGV, 2 do
  local what, upTo = ARGV[at], ARGV[at + 1] or #KEYS
  ${once}
  for number = first, upTo do
    local key, id = KEYS[number], ARGV[5 + number]
    ${body}
  end
  first = upTo + 1
end`;
}

/** Lua for the text of an error that `pcall` caught. It is one operation's reply, and does not fail the batch. */
export function errorText(caught: string): string {
  return `type(${caught}) == 'table' and ${caught}.err or tostring(${caught})`;
}
