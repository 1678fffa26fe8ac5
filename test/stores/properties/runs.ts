/** Parameters for fast-check. For a longer or a different search: PROPERTY_SEED=7 PROPERTY_SCALE=20 npm test -- model */
export function runs(usual: number) {
  return {
    seed: Number(process.env.PROPERTY_SEED ?? 1),
    numRuns: usual * Number(process.env.PROPERTY_SCALE ?? 1),
  };
}
