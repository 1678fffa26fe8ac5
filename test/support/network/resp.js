// Just enough of RESP2 for a proxy that routes commands.

/** Reads the value at `start`. Gives it and where it ends, or nothing while it is incomplete. */
function parse(buffer, start) {
  const lineEnd = buffer.indexOf('\r\n', start);
  if (lineEnd < 0) return undefined;
  const type = String.fromCharCode(buffer[start]);
  const line = buffer.toString('utf8', start + 1, lineEnd);
  let end = lineEnd + 2;
  if (type === '+') return { value: line, end };
  if (type === '-') return { value: new Error(line), end };
  const number = Number(line);
  if (type === ':') return { value: number, end };
  if (number < 0) return { value: null, end };
  if (type === '$') {
    if (end + number + 2 > buffer.length) return undefined;
    return { value: buffer.subarray(end, end + number), end: end + number + 2 };
  }
  const value = [];
  while (value.length < number) {
    const item = parse(buffer, end);
    if (!item) return undefined;
    value.push(item.value);
    end = item.end;
  }
  return { value, end };
}

/** Calls `receive` with each value from a socket. A status is a string, a bulk string a Buffer, an error an Error. */
function readValues(socket, receive) {
  let rest = Buffer.alloc(0);
  socket.on('data', (data) => {
    const buffer = rest.length > 0 ? Buffer.concat([rest, data]) : data;
    let start = 0;
    for (let item; (item = parse(buffer, start)); start = item.end) receive(item.value);
    rest = buffer.subarray(start);
  });
}

/** The reverse of `readValues`, as latin1 text, which keeps every byte. */
function encode(value) {
  if (value === null) return '$-1\r\n';
  if (Buffer.isBuffer(value)) return `$${value.length}\r\n${value.toString('latin1')}\r\n`;
  if (Array.isArray(value)) return `*${value.length}\r\n${value.map(encode).join('')}`;
  if (value instanceof Error) return `-${Buffer.from(value.message).toString('latin1')}\r\n`;
  return `${typeof value === 'number' ? ':' : '+'}${value}\r\n`;
}

/** What is written in one turn of the event loop leaves together, as a pipeline did when it came. */
function writeValue(socket, value) {
  if (!socket.writableCorked) {
    socket.cork();
    process.nextTick(() => socket.uncork());
  }
  socket.write(encode(value), 'latin1');
}

const bulk = (value) => (Buffer.isBuffer(value) ? value : Buffer.from(String(value)));

module.exports = { bulk, readValues, writeValue };
