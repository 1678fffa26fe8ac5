import { run, showNotice, showScore } from './panel.js';
import { request } from './request.js';
import { drawTimeline, reserveTimeline, scaleFor } from './timeline.js';

const OUTCOMES = { good: 'bought', bad: 'oversold', neutral: 'sold out' };
const panel = document.querySelector('#race');
const form = panel.querySelector('form');
/** The numbers of the results on show, unless a race has begun since. */
let shown;

form.addEventListener('submit', (event) => {
  event.preventDefault();
  run(panel, 'Racing…', raceBoth);
});
form.addEventListener('input', () => {
  if (shown) showNotice(panel, mismatch());
});
for (const card of panel.querySelectorAll('.card')) reserveTimeline(card, form.buyers.valueAsNumber);
form.requestSubmit();

function numbers() {
  return `buyers=${form.buyers.valueAsNumber}&stock=${form.stock.valueAsNumber}`;
}

function mismatch() {
  return shown === numbers() ? '' : 'Race again to use the new numbers';
}

async function raceBoth() {
  shown = undefined;
  const query = numbers();
  const race = async (locked) => (await request(`race?locked=${locked}&${query}`, { method: 'POST' })).body;
  const [unlocked, locked] = await Promise.all([race(false), race(true)]);

  // One scale for both, so that the price of the lock shows too.
  const scale = scaleFor([...unlocked.buyers, ...locked.buyers]);
  draw(panel.querySelector('#unlocked'), unlocked, scale);
  draw(panel.querySelector('#locked'), locked, scale);
  if (locked.store === 'memory') explainMemoryStore();
  shown = query;
  return mismatch();
}

function draw(card, { stock, sold, buyers }, scale) {
  const verdict = sold > stock ? ['bad', `${sold - stock} oversold`] : ['good', 'none oversold'];
  showScore(card, `${sold} sold`, `of ${stock} in stock`, ...verdict);

  const served = buyers.filter((buyer) => buyer.bought).sort((a, b) => a.ended - b.ended);
  const toneOf = (buyer) => {
    if (!buyer.bought) return 'neutral';
    return served.indexOf(buyer) < stock ? 'good' : 'bad';
  };
  drawTimeline(card, buyers, scale, (buyer) => {
    const tone = toneOf(buyer);
    return { tone, detail: `saw ${buyer.saw},`, outcome: OUTCOMES[tone] };
  });
}

function explainMemoryStore() {
  const about = panel.querySelector('.about');
  // The new text is shorter, and the panels below must not move up.
  about.style.minHeight = `${about.offsetHeight}px`;
  about.textContent =
    'No Redis was found, so this is one instance with its locks in memory. Install Redis to race two.';
}
