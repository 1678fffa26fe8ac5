// The demo's page. It runs with the package tests, so that `npm test` needs no browser.
// Its parts are not spec files, so that they can share one browser and one demo.
import { burst } from './page/burst';
import { faults } from './page/faults';
import { layout } from './page/layout';
import { panels } from './page/panels';
import { payment } from './page/payment';
import { race } from './page/race';
import { useDemoPage } from './page/demo-page';

const demoPage = useDemoPage();

describe('the race', () => race(demoPage));
describe('the layout', () => layout(demoPage));
describe('the payment', () => payment(demoPage));
describe('the burst of calls', () => burst(demoPage));
describe('the other panels', () => panels(demoPage));
// Last, since it ends by stopping the demo.
describe('when something fails', () => faults(demoPage));
