import { compileExamples, pagesIn } from '../docs/examples';
import { releasedSource } from './release';

it("the examples in the release's manual compile against the present types", () => {
  const { count, errors } = compileExamples(pagesIn(releasedSource()));
  expect(count).toBeGreaterThanOrEqual(20);
  expect(errors).toBe('');
}, 120_000);
