import { CLIENT_FAULTS } from './client-faults';
import { schedule } from './schedule';
import { SERVER_FAULTS } from './server-faults';
import { kindsFor } from '../workload';

function rounds(seed: number, topology: string, lock = 'library') {
  const all = schedule(seed, topology, kindsFor({ topology, lock }));
  return Array.from({ length: 25 }, () => all.next().value as any);
}

describe.each(Object.keys(SERVER_FAULTS))('the schedule on %s', (topology) => {
  it('depends on the seed alone', () => {
    expect(rounds(1, topology)).toEqual(rounds(1, topology));
    expect(rounds(1, topology)).not.toEqual(rounds(2, topology));
  });

  it('gives the plain lock the same faults', () => {
    const faults = (lock) =>
      rounds(1, topology, lock).map(({ server, client, length }) => [server, client, length]);
    expect(faults('plain')).toEqual(faults('library'));
  });

  it('brings every fault within 25 rounds', () => {
    const dealt = rounds(1, topology).flatMap(({ server, client }) => [server, client]);
    expect(new Set(dealt.filter(Boolean))).toEqual(
      new Set(Object.keys({ ...SERVER_FAULTS[topology], ...CLIENT_FAULTS })),
    );
  });
});
