// Reads the hash of a lock without the library's help, and checks that its parts agree with each other.
import assert from 'node:assert';

/** Gives every field's values as JSON. Numbers go as text, since cjson would round a token. */
const DUMP = `
local function json(value)
  if type(value) == 'number' then return string.format('%.0f', value) end
  if type(value) ~= 'table' then return cjson.encode(value) end
  local parts = {}
  for name, each in pairs(value) do parts[#parts + 1] = cjson.encode(tostring(name)) .. ':' .. json(each) end
  return '{' .. table.concat(parts, ',') .. '}'
end
local all, fields = redis.call('HGETALL', KEYS[1]), {}
for i = 1, #all, 2 do
  local value = all[i + 1]
  if #all > 2 then fields[all[i]] = { cmsgpack.unpack(value) }
  else
    local form, deadline, token = struct.unpack('<c5dd', value)
    fields[all[i]] = { form, deadline, token, string.match(value, '^%d+ (%d+) %d (.*)', 30) }
  end
end
return json(fields)`;

export interface StoredClaim {
  id: string;
  client: string;
  deadline: number;
  token: number;
  limit: number;
}

export interface StoredLock {
  holders: StoredClaim[];
  queue: StoredClaim[];
  /** By client, the time at which its waiters count as dead. */
  alive: Record<string, number>;
}

const values = (table) => Object.values<any>(table);
const clientOf = (who: string) => who.split(' ')[0];

function tally(items: (string | number)[]) {
  const counts = {};
  for (const item of items) counts[item] = (counts[item] ?? 0) + 1;
  return counts;
}

/** `rest`: how many milliseconds late the end of a lease may be noticed. */
export async function readLock(client, key: string, rest = 0): Promise<StoredLock> {
  const { lock1: head, ...fields } = JSON.parse(await client.eval(DUMP, 1, `lock:${key}`));
  if (head) return readGeneral(head, fields, rest);
  const holders = Object.entries(fields).map(([id, solo]) => {
    const [form, deadline, token, limit, who] = values(solo);
    assert.strictEqual(form, 'solo1');
    return { id, client: clientOf(who), deadline, token, limit: Number(limit) };
  });
  assert(holders.length <= 1, 'the short form has one field');
  return { holders, queue: [], alive: {} };
}

function readGeneral(head, fields, rest: number): StoredLock {
  const [token, , count, waiting, due, , cursor, last, holderEnds, queueEnds, limits] = values(head);

  // Takes each claim out of `fields`, so that a cycle fails and an orphan is left over.
  function walk(ends): StoredClaim[] {
    const [first, final] = values(ends);
    assert.strictEqual(first === '', final === '', 'a list has both ends or neither');
    const list = [];
    for (let id = first; id !== '';) {
      assert(fields[`c:${id}`], `${id} is linked once, and stored`);
      const [deadline, token, limit, , , , , who, prev, next] = values(fields[`c:${id}`]);
      delete fields[`c:${id}`];
      if (list.length > 0) assert.strictEqual(prev, list.at(-1).id, `the claim before ${id}`);
      list.push({ id, client: clientOf(who), deadline, token, limit });
      id = id === final ? '' : next;
    }
    assert.strictEqual(list.at(-1)?.id ?? '', final, 'the end of the list');
    return list;
  }

  const holders = walk(holderEnds);
  const queue = walk(queueEnds);
  assert.deepStrictEqual([count, waiting], [holders.length, queue.length], 'the counts');
  assert(count + waiting > 0, 'an idle lock is deleted');
  assert.deepEqual(limits, tally(holders.map(({ limit }) => limit)), 'the holders by limit');
  assert(cursor === '' || holders.some(({ id }) => id === cursor), 'the cursor is on a holder');
  for (const holder of holders) {
    assert(holder.token > 0 && holder.token <= token, `the token of ${holder.id}`);
    assert(holder.deadline + rest >= due, `${holder.id} is not due before the lock is`);
    assert(holder.deadline <= last, `the key would not expire under ${holder.id}`);
  }
  for (const waiter of queue) assert.strictEqual(waiter.deadline, 0, `${waiter.id} has no lease`);

  const peers = Object.entries(fields).map(
    ([name, peer]) => [name.replace(/^p:/, ''), values(peer)] as const,
  );
  const counts = Object.fromEntries(peers.map(([name, peer]) => [name, peer[3]]));
  assert.deepEqual(
    counts,
    tally(queue.map(({ client }) => client)),
    'the waiters by client, and no other field',
  );
  return { holders, queue, alive: Object.fromEntries(peers.map(([name, peer]) => [name, peer[0]])) };
}
