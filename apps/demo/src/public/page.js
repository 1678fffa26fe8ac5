const form = document.querySelector('form');
const button = form.querySelector('button');
const problem = document.querySelector('#problem');

const OUTCOMES = { bought: 'bought', oversold: 'oversold', refused: 'sold out' };
const SLOW_MOTION = 1.5;

form.addEventListener('submit', (event) => {
  event.preventDefault();
  raceBoth();
});
raceBoth();

async function raceBoth() {
  button.disabled = true;
  problem.hidden = true;
  try {
    const [unlocked, locked] = await Promise.all([race(false), race(true)]);
    // One scale for both, so that the price of the lock shows too.
    const longest = Math.max(...[...unlocked.buyers, ...locked.buyers].map((buyer) => buyer.ended));
    const step = Math.ceil(longest / 500) * 100;
    const scale = { step, end: Math.ceil(longest / step) * step };
    draw(document.querySelector('#unlocked'), unlocked, scale);
    draw(document.querySelector('#locked'), locked, scale);
    if (locked.store === 'memory') {
      document.querySelector('#setting').textContent =
        'No Redis was found, so this is one instance with its locks in memory. Install Redis to race two.';
    }
  } catch (error) {
    problem.textContent = `The race did not finish: ${error.message}`;
    problem.hidden = false;
  } finally {
    button.disabled = false;
  }
}

async function race(locked) {
  const query = new URLSearchParams({
    locked,
    buyers: form.buyers.valueAsNumber,
    stock: form.stock.valueAsNumber,
  });
  const response = await fetch(`race?${query}`, { method: 'POST' });
  const body = await response.json();
  if (!response.ok) throw new Error(body.message);
  return body;
}

function draw(section, { stock, sold, buyers }, scale) {
  const extra = sold - stock;
  section
    .querySelector('.score')
    .replaceChildren(
      element('strong', '', `${sold} sold`),
      ` of ${stock} in stock `,
      extra > 0 ? element('b', 'oversold', `${extra} oversold`) : element('b', 'bought', 'none oversold'),
    );

  const served = buyers.filter((buyer) => buyer.bought).sort((a, b) => a.ended - b.ended);
  const outcomeOf = (buyer) =>
    !buyer.bought ? 'refused' : served.indexOf(buyer) < stock ? 'bought' : 'oversold';
  const rows = buyers.map((buyer, index) => row(buyer, index + 1, outcomeOf(buyer), scale));
  section.querySelector('.timeline').replaceChildren(...rows);

  const ticks = Array.from({ length: scale.end / scale.step + 1 }, (_, index) => index * scale.step);
  section
    .querySelector('.axis')
    .replaceChildren(...ticks.map((ms) => element('span', '', ms ? `${ms} ms` : '0')));
  section.style.setProperty('--grid', `${(100 * scale.step) / scale.end}%`);
}

function row({ instance, asked, began, ended, saw }, number, outcome, scale) {
  const track = element(
    'span',
    'track',
    bar('waiting', asked, began, scale),
    bar(outcome, began, ended, scale),
  );
  track.role = 'img';
  track.title = track.ariaLabel = `Waited ${began - asked} ms, then ${ended - began} ms in checkout`;
  const result = element('span', 'result', `saw ${saw}, `, element('b', outcome, OUTCOMES[outcome]));
  result.style.animationDelay = `${ended * SLOW_MOTION}ms`;
  return element(
    'li',
    '',
    element('span', 'buyer', `Buyer ${number}`, element('em', '', instance)),
    track,
    result,
  );
}

function bar(kind, from, to, { end }) {
  const node = element('i', kind);
  Object.assign(node.style, {
    left: `${(100 * from) / end}%`,
    width: `${(100 * (to - from)) / end}%`,
    animationDelay: `${from * SLOW_MOTION}ms`,
    animationDuration: `${(to - from) * SLOW_MOTION}ms`,
  });
  return node;
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}
