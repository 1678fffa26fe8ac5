export const sum = (values) => values.reduce((a, b) => a + b, 0);

export function quantile(values, q) {
  const sorted = Float64Array.from(values).sort();
  const at = (sorted.length - 1) * q;
  const [below, above] = [sorted[Math.floor(at)], sorted[Math.ceil(at)]];
  return below + (above - below) * (at % 1);
}

export const median = (values) => quantile(values, 0.5);

/** The median, least and greatest value of one field over the rounds. */
export function summary(rounds, field) {
  const values = rounds.map((round) => round[field]);
  return { median: median(values), min: Math.min(...values), max: Math.max(...values), total: sum(values) };
}

/** Jain's index: 1 when all shares are equal, 1/n when one takes everything. */
export const jain = (shares) => sum(shares) ** 2 / (shares.length * sum(shares.map((x) => x * x)));

/** How many of these [start, end] spans began before an earlier one had ended. */
export function overlaps(spans) {
  let count = 0;
  let busyUntil = -Infinity;
  for (const [start, end] of spans.toSorted((a, b) => a[0] - b[0])) {
    if (start < busyUntil) count++;
    busyUntil = Math.max(busyUntil, end);
  }
  return count;
}

export function format(value) {
  if (!Number.isFinite(value)) return 'n/a';
  const digits = Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString('en-US', digits);
}
