/** The headers that belong to the body. The others, such as cookies, belong to each request. */
export const BODY_HEADERS = [
  'cache-control',
  'content-disposition',
  'content-encoding',
  'content-language',
  'content-location',
  'content-type',
  'etag',
  'last-modified',
  'link',
  'location',
  'vary',
];

/** The headers among the arguments of `writeHead`: an object, or a list of names and values in turn. */
export function headersIn(args: unknown[]): [string, string | number | string[]][] {
  const given = args.find((each) => typeof each === 'object') ?? {};
  if (!Array.isArray(given)) return Object.entries(given).filter(([, value]) => value !== undefined);
  const list = given as string[];
  return list.flatMap((name, index) =>
    index % 2 === 0 ? [[name, list[index + 1]] as [string, string]] : [],
  );
}
