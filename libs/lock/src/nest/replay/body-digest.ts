import { createHash } from 'node:crypto';
import { digest } from '../../recipes/idempotent/fingerprint.js';

/** Later parts count as one, so that memory is bounded. */
const PARTS_MAX = 10_000;
/** How far into a part its field's name is looked for. */
const HEAD_MAX = 1024;
const FIELD_NAME = /;\s*name=("[^"]*"|[^;\r]*)/i;

/**
 * Hashes a body as it arrives. A form is hashed part by part, since a retry has another boundary,
 * and may have its fields in another order.
 */
export class BodyDigest {
  /** How much has been hashed. A boundary counts as one. */
  length = 0;
  /** Nothing beyond this length is hashed. */
  limit = Infinity;
  private readonly parts: { field: string; digest: string }[] = [];
  private hash = createHash('sha256');
  private head = '';
  /** Held back, since a boundary may begin in it. */
  private tail: string;
  private ended = false;

  constructor(private readonly boundary: string | undefined) {
    // A boundary follows a line end, except for the first.
    this.tail = boundary ? '\r\n' : '';
  }

  /** Whether all of it has come. A form's reader may stop before the stream has ended. */
  get whole(): boolean {
    return this.ended || this.closed;
  }

  /** Two dashes follow a form's last boundary, and nothing after them is part of the form. */
  private get closed(): boolean {
    return this.parts.length > 0 && (this.head + this.tail).startsWith('--');
  }

  add(bytes: Buffer): void {
    if (!this.boundary) return this.extendPart(bytes.toString('latin1'));
    const delimiter = `\r\n--${this.boundary}`;
    const pieces = (this.tail + bytes.toString('latin1')).split(delimiter);
    const last = pieces.pop()!;
    for (const piece of pieces) this.endPart(piece);
    this.tail = last.slice(-delimiter.length);
    this.extendPart(last.slice(0, -delimiter.length));
  }

  end(): void {
    this.extendPart(this.tail);
    this.tail = '';
    this.ended = true;
  }

  /** A whole form is sorted by field. Parts with the same name keep their order, as in a list. */
  value(): string {
    const sorts = this.whole && this.limit === Infinity;
    const parts = sorts ? this.parts.toSorted(byField) : this.parts;
    const rest = sorts && this.closed ? '' : this.hash.copy().digest('base64');
    return digest([...parts.map((part) => part.digest), rest].join());
  }

  private extendPart(text: string): void {
    const wanted = text.slice(0, Math.max(this.limit - this.length, 0));
    this.head += wanted.slice(0, HEAD_MAX - this.head.length);
    this.hash.update(wanted, 'latin1');
    this.length += wanted.length;
  }

  private endPart(rest: string): void {
    this.extendPart(rest);
    if (this.parts.length === PARTS_MAX || this.length >= this.limit) return this.extendPart('\0');
    const field = digest(FIELD_NAME.exec(this.head)?.[1] ?? '');
    this.parts.push({ field, digest: this.hash.digest('base64') });
    this.hash = createHash('sha256');
    this.head = '';
    this.length++;
  }
}

function byField(one: { field: string }, other: { field: string }): number {
  return Number(one.field > other.field) - Number(one.field < other.field);
}
