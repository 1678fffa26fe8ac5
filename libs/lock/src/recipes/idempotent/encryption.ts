// AES-256-GCM. A result is bound to its record's key, so that it cannot be moved to another user's.
import {
  createCipheriv,
  createDecipheriv,
  createSecretKey,
  hkdfSync,
  type KeyObject,
  randomBytes,
} from 'node:crypto';

const CIPHER = 'aes-256-gcm';
const NONCE_BYTES = 12;
const TAG_BYTES = 16;
const SECRET_MIN = 32;

/** The secrets are never shown in a message. */
export function encryptionKeys(secrets: unknown): KeyObject[] {
  if (secrets == null) return [];
  const given = Array.isArray(secrets) ? (secrets as unknown[]) : [];
  const trimmed = given.map((secret) => (typeof secret === 'string' ? secret.trim() : secret));
  // Outside a rotation, the variable for the previous key is not set.
  const [present, ...earlier] = trimmed;
  return [present, ...earlier.filter(Boolean)].map((secret) => {
    if ((typeof secret === 'string' || secret instanceof Uint8Array) && secret.length >= SECRET_MIN)
      return createSecretKey(Buffer.from(hkdfSync('sha256', secret, '', 'nestjs-locked results', 32)));
    throw new TypeError(
      `nestjs-locked: \`encryptionKeys\` must be an array of secrets of at least ${SECRET_MIN} characters, ` +
        'such as those from `openssl rand -base64 32`. Is the environment variable for one missing?',
    );
  });
}

export function encrypt(bytes: Buffer, key: KeyObject, record: string): Buffer {
  const nonce = randomBytes(NONCE_BYTES);
  const cipher = createCipheriv(CIPHER, key, nonce).setAAD(Buffer.from(record));
  return Buffer.concat([nonce, cipher.update(bytes), cipher.final(), cipher.getAuthTag()]);
}

/** Gives nothing if none of the keys fits. */
export function decrypt(sealed: Buffer, keys: readonly KeyObject[], record: string): Buffer | undefined {
  for (const key of keys) {
    try {
      const decipher = createDecipheriv(CIPHER, key, sealed.subarray(0, NONCE_BYTES), {
        authTagLength: TAG_BYTES,
      });
      decipher.setAAD(Buffer.from(record)).setAuthTag(sealed.subarray(-TAG_BYTES));
      return Buffer.concat([decipher.update(sealed.subarray(NONCE_BYTES, -TAG_BYTES)), decipher.final()]);
    } catch {
      // The next key may be the one.
    }
  }
  return undefined;
}
