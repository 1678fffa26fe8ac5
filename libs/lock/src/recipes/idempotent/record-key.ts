// A template's record is named by its key and the lengths of the key's parts, as in `pay:ann:k1#4.3.1.2.0`.
// Otherwise user `a:b` with key `c` would get the result of user `a` with key `b:c`.

export function recordKey(parts: string[], join: (parts: string[]) => string): string {
  return parts.length > 1 ? `${join(parts)}#${parts.map(({ length }) => length).join('.')}` : join(parts);
}

/** The key as its template spells it. */
export function spelledKey(record: string): string {
  const at = record.lastIndexOf('#');
  const lengths = record.slice(at + 1).split('.');
  const fits = lengths.length > 1 && lengths.reduce((sum, length) => sum + Number(length), 0) === at;
  return fits ? record.slice(0, at) : record;
}
