const { execFile } = require('node:child_process');
const { join } = require('node:path');
const { promisify } = require('node:util');
const { host, reservePort } = require('../network/ports');

/** Restarts a server with a second port, for TLS under a self-signed certificate. `ca` is that certificate's file. */
async function serveTls(server) {
  const [key, ca] = ['key.pem', 'cert.pem'].map((name) => join(server.dir, name));
  const request = `req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:${host}`;
  await promisify(execFile)('openssl', [...request.split(' '), '-keyout', key, '-out', ca]);
  const { port, release } = await reservePort();
  const settings = { port, 'cert-file': ca, 'key-file': key, 'auth-clients': 'no' };
  await server.restart({
    args: Object.entries(settings).flatMap(([name, value]) => [`--tls-${name}`, value]),
  });
  return { port, ca, url: `rediss://${host}:${port}`, stop: release };
}

module.exports = { serveTls };
