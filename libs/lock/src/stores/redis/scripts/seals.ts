import { script } from './script.js';

/** Makes a slot's seal if there is none. A seal that is made again gets another serial. */
export const MAKE_SEAL = script(`
-- KEYS[1]  the seal
-- ARGV[1]  a new serial
-- Gives the seal's serial.
local seal, newSerial = KEYS[1], ARGV[1]
-- A full Redis lets a script write once it has made a write that needs no memory.
redis.call('HDEL', seal, '')
redis.call('HSETNX', seal, 'serial', newSerial)
return redis.call('HGET', seal, 'serial')
`);

/** Enters a seal in the record, or finds that the slot had another one in this epoch. */
export const ENTER_SEAL = script(`
-- KEYS[1]  the server's record
-- ARGV     the id of the epoch, the slot, and the seal's serial
-- Gives 1 if the slot has lost nothing in that epoch, and 0 if the epoch is over.
local SLOTS_PER_FIELD = 64
local record, epoch, slot, serial = KEYS[1], ARGV[1], ARGV[2] + 0, ARGV[3]
if redis.call('HGET', record, 'id') ~= epoch then return 0 end
redis.call('HDEL', record, '')

local field, place = 's:' .. math.floor(slot / SLOTS_PER_FIELD), ' ' .. slot % SLOTS_PER_FIELD .. '='
local entries = redis.call('HGET', record, field) or ''
if string.match(entries, '^%S*') ~= epoch then entries = epoch end
local entered = string.match(entries, place .. '(%S+)')
if not entered then redis.call('HSET', record, field, entries .. place .. serial) end
if not entered or entered == serial then return 1 end

-- Without its id the record looks flushed to every instance.
redis.call('HDEL', record, 'id')
return 0
`);

/** Makes a seal valid for an epoch, unless it has been lost since it was entered. */
export const CLOSE_SEAL = script(`
-- KEYS[1]  the seal
-- ARGV     the id of the epoch, and the serial that the record has
local seal, epoch, serial = KEYS[1], ARGV[1], ARGV[2]
redis.call('HDEL', seal, '')
if redis.call('HGET', seal, 'serial') == serial then redis.call('HSET', seal, 'id', epoch) end
`);
