// The part of the lock script that has a function for each action. They are listed at the top of locks.ts.
import { WAITERS_SHOWN } from '../../../core/contract/store.js';
import { Mode } from './script.js';

export const LOCK_ACTIONS = `
local RESTORING, LOOKING = '${Mode.Restoring}', '${Mode.Looking}'
local WAITERS_SHOWN = ${WAITERS_SHOWN}
local actions = {}

function actions.acquire(id, op)
  if peers[me] then keepPeerAlive(op.ttl) end
  local c = living(id)
  -- A request from a dead connection may arrive after a later one, and must then change nothing.
  if c and sentAt > c.stamp then
    c.stamp, changed[id] = sentAt, c
    -- A claim that is still asking has not begun its work, so a grant that a loss of data put in doubt is taken back.
    if c.deadline > 0 and (quiet or not allows(lock.holding)) then drop(c) end
  end
  serveQueue()
  c = claims[id]
  if not c and lock.waiting == 0 and admits(op.limit) then
    c = newClaim(id, op)
    grant(c, op.ttl)
    return c.token
  elseif c and c.deadline > 0 then
    if quiet then return QUIET elseif isForced(c) then return FORCED elseif not allows(lock.holding) then return AGAIN end
    c.fixed = c.fixed or op.fixed
    endsAt(c, math.max(c.deadline, now + op.ttl))
    return c.token
  end
  if since and questionHolders() then return AGAIN end
  local left = lock.holding > 0 and math.max(lock.due - now, 1) or op.ttl
  if op.queue then
    if c then return { QUEUED, left } end
    local p = keepPeerAlive(op.ttl)
    p.waiters, lock.waiting = p.waiters + 1, lock.waiting + 1
    -- A waiter becomes fixed only when its sender takes the grant. Otherwise a waiter that a snapshot brought back
    -- could be granted, and then adopted, although its call has long ended.
    c = newClaim(id, op)
    c.fixed = false
    append(lock.queue, c)
    return { JOINED, left }
  end
  if unfinished then return AGAIN end
  if c then drop(c); serveQueue() end
  return quiet and QUIET or { BUSY, left }
end

function actions.withdraw(id)
  local c = living(id)
  if c then drop(c) end
  serveQueue()
  if not c then return GONE end
  return c.deadline > 0 and isForced(c) and FORCED or CONTENDED
end

-- A holder that was one too many learns that from its release.
function actions.release(id)
  revokeSurplus()
  return actions.withdraw(id)
end

-- Redis builds every function anew on each call, and a contended lock needs only the three above.
if otherActions then
  function actions.renew(id, op)
    local c = living(id)
    if not c or c.deadline == 0 then
      -- Nothing has been granted since the data was lost, so whoever held the lock then still does.
      if mode ~= RESTORING then return GONE end
      if c then drop(c) end
      c = newClaim(id, op)
      c.token = op.token
      hold(c, now + op.ttl)
    elseif isForced(c) then return FORCED
    -- On a quorum a lease becomes fixed, and so open to adoption, only with the token that the majority gave.
    elseif op.fixed and not c.fixed then c.fixed, c.token = true, op.token end
    lock.token = math.max(lock.token, c.token)
    c.putBack = c.putBack or mode == RESTORING
    if not quiet then revokeSurplus() end
    if c.forced then return FORCED end
    -- The mark has done its work. If it stayed, a later snapshot could bring this claim back, after its end, as one
    -- that is certainly at work.
    if not quiet and allows(lock.holding) then c.putBack = false end
    if sentAt >= c.stamp then c.stamp, c.who, c.note = sentAt, sender, op.note
    elseif op.name == 'extend' then return OK end
    c.ttl = op.ttl
    endsAt(c, op.name == 'renew' and math.max(c.deadline, now + op.ttl) or now + op.ttl)
    return OK
  end
  actions.extend = actions.renew

  function actions.adopt(id, op)
    if quiet then return QUIET end
    local c, fixed = living(id), living(op.fixedId)
    if not c and fixed and fixed.fixed and fixed.deadline > 0 and not isForced(fixed) then
      revoke(fixed)
      drop(fixed)
      c = newClaim(id, op)
      c.token, c.limit, c.fixedUntil = fixed.token, fixed.limit, fixed.deadline
      hold(c, now + op.ttl)
    end
    if not c or isForced(c) then return GONE end
    endsAt(c, math.max(c.deadline, now + op.ttl))
    return { ADOPTED, c.token, c.limit }
  end

  function actions.unadopt(id)
    local c = living(id)
    if not c or not c.fixedUntil then return GONE end
    endsAt(c, c.fixedUntil)
    c.fixed, c.fixedUntil = true, false
    return OK
  end

  function actions.evict(id)
    if quiet and mode ~= LOOKING then return QUIET end
    local c = living(id)
    if not c or c.deadline == 0 then return GONE end
    revoke(c)
    if c.fixed then drop(c); serveQueue() end
    return OK
  end

  function actions.force()
    if quiet and mode ~= LOOKING then return QUIET end
    if lock.holding == 0 then return GONE end
    lock.forcedUpTo, lock.due, lock.cursor, budget = lock.token, 0, '', math.max(budget, 1)
    dropEndedLeases()
    return OK
  end

  local function shown(c, ...)
    return { c.id, string.match(c.who, ' (%S+)'), string.match(c.who, '^(%S+)|') or c.note or '', ... }
  end

  -- Gives the number of waiters, the holder at which to go on, a page of holders from 'from', and the first waiters.
  function actions.inspect(from)
    if from ~= '' and (not claim(from) or claim(from).deadline == 0) then return AGAIN end
    local holders, waiters, id = {}, {}, lock.queue[1]
    while id ~= '' and #waiters < WAITERS_SHOWN do
      waiters[#waiters + 1], id, budget = shown(claim(id)), following(lock.queue, claim(id)), budget - 0.5
    end
    id = from == '' and lock.holders[1] or from
    while id ~= '' and (budget > 0 or #holders == 0) do
      local c = claim(id)
      if c.deadline > now then table.insert(holders, shown(c, c.token, c.deadline - now, isForced(c) and 1 or 0)) end
      id, budget = following(lock.holders, c), budget - 0.5
    end
    return { lock.waiting, id, holders, waiters }
  end

  -- Does only what every action does first. Gives how long the key may still be needed.
  function actions.tidy()
    return lock.holding + lock.waiting > 0 and math.max(lock.latest - now, 1) or 0
  end
end
`;
