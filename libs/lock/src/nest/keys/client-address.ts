import { isIPv6, SocketAddress } from 'node:net';

/** What one client has: an IPv4 address, or the /64 of an IPv6 one, since a client can choose among all of that. */
export function clientAddress(ip: string | undefined): string | undefined {
  // Some proxies forward the client's port too, which differs for each connection.
  const text = ip?.trim().replace(/^(?:\[(.+)\]|([\d.]+))(?::\d+)?$/, '$1$2');
  if (!text || !isIPv6(text)) return text;
  const { address } = new SocketAddress({ address: text.split('%')[0], family: 'ipv6' });
  if (address.startsWith('::ffff:') && address.includes('.')) return address.slice('::ffff:'.length);
  const [left, right = []] = address.split('::').map((half) => (half ? half.split(':') : []));
  const groups = [...left, ...Array<string>(8 - left.length - right.length).fill('0'), ...right];
  // Behind NAT64, every IPv4 client has an address under one prefix.
  if (address.startsWith('64:ff9b:1:')) return address;
  if (groups.slice(0, 6).join(':') === '64:ff9b:0:0:0:0') return dotted(groups.slice(6));
  return `${groups.slice(0, 4).join(':')}::/64`;
}

function dotted(groups: string[]): string {
  return Buffer.from(groups.map((group) => group.padStart(4, '0')).join(''), 'hex').join('.');
}
