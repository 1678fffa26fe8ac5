import { run, showScore } from './panel.js';
import { request } from './request.js';
import { drawTimeline, reserveTimeline, scaleFor } from './timeline.js';

const CALLS = 10;
const panel = document.querySelector('#burst');

panel.querySelector('button').addEventListener('click', () => run(panel, 'Calling…', sendBoth));
for (const card of panel.querySelectorAll('.card')) reserveTimeline(card, CALLS);

async function sendBoth() {
  const burst = async (paced) => (await request(`burst?paced=${paced}`, { method: 'POST' })).body.calls;
  const [unpaced, paced] = await Promise.all([burst(false), burst(true)]);

  // One scale for both, so that the price of pacing shows too.
  const scale = scaleFor([...unpaced, ...paced]);
  draw(panel.querySelector('#unpaced'), unpaced, scale);
  draw(panel.querySelector('#paced'), paced, scale);
}

function draw(card, calls, scale) {
  const refused = calls.filter(({ status }) => status === 429).length;
  const verdict = refused > 0 ? ['bad', `${refused} got 429`] : ['good', 'none got 429'];
  showScore(card, `${calls.length - refused} served`, `of ${calls.length} calls`, ...verdict);
  drawTimeline(card, calls, scale, ({ status }) => ({
    tone: status === 429 ? 'bad' : 'good',
    detail: 'got',
    outcome: status,
  }));
}
