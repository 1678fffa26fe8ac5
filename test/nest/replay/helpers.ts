import type { ExecutionContext } from '@nestjs/common';

/** A guard that takes the Authorization header for the user's id. */
export const signIn = {
  canActivate(context: ExecutionContext) {
    const request = context.getType() === 'http' ? context.getArgByIndex(0) : context.getArgByIndex(2).req;
    if (request.headers.authorization) request.user = { id: request.headers.authorization };
    return true;
  },
};

/** The body of each result on a server, decoded far enough to search it. */
export async function storedResults({ client }): Promise<string[]> {
  const names: string[] = await client.keys('*~locked:result:*');
  const texts = await Promise.all(names.map((name) => client.get(name)));
  return texts.map((text) => Buffer.from(text.split(' ').at(-1), 'base64').toString('latin1'));
}

/** The status that `call` is refused with, or what it gives. */
export const valueOrStatus = (call: PromiseLike<unknown>) =>
  Promise.resolve(call).catch((error) => error.getStatus());
