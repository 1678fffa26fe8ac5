import { element, showProblem, showScore } from './panel.js';
import { request } from './request.js';

const PRICE = 20;
const panel = document.querySelector('#payment');
const payButton = panel.querySelector('#pay');
let order = newOrder();

// The button stays enabled on purpose: every click is a request, as a retry on a poor network would be.
payButton.addEventListener('click', () => {
  showProblem(panel);
  pay(order, 'payments-unprotected', order.unprotected);
  pay(order, 'payments', order.idempotent);
});
// A held Enter would click faster than the browser can send, until requests time out in its own queue.
payButton.addEventListener('keydown', (event) => {
  if (event.repeat && event.key === 'Enter') event.preventDefault();
});
panel.querySelector('#new-order').addEventListener('click', () => {
  order = newOrder();
  showProblem(panel);
  drawOrder();
});

function newOrder() {
  return {
    // Not randomUUID(), which a page served over plain HTTP from another machine does not have.
    key: crypto.getRandomValues(new Uint32Array(4)).join('-'),
    unprotected: { clicks: [], charges: [] },
    idempotent: { clicks: [], charges: [] },
  };
}

async function pay({ key }, route, account) {
  const click = {};
  account.clicks.push(click);
  drawOrder();
  try {
    const headers = { 'Idempotency-Key': key };
    const receipt = await request(`${route}?hold=400`, { method: 'POST', headers });
    // The server counts the charges, since a click whose answer was lost may have made one too.
    takeStatement(account, (await request(`${route}/charges`, { headers })).body);
    click.charge = receipt.body.charge;
    click.replayed = receipt.headers.has('Idempotent-Replayed');
  } catch (error) {
    click.failed = true;
    if (key === order.key) showProblem(panel, error.message);
  }
  drawOrder();
}

function takeStatement(account, charges) {
  // A server that has restarted has forgotten the order, so the clicks that are under way begin a fresh one.
  const forgotten = account.charges.length > 0 && account.charges[0] !== charges[0];
  if (forgotten) account.clicks = account.clicks.filter(({ charge, failed }) => !charge && !failed);
  // Statements can overtake each other, and the longer one is the later.
  if (forgotten || charges.length > account.charges.length) account.charges = charges;
}

function drawOrder() {
  draw(panel.querySelector('#unprotected'), order.unprotected);
  draw(panel.querySelector('#idempotent'), order.idempotent);
}

function draw(card, { clicks, charges }) {
  drawScore(card, charges.length);
  const rows = clicks.map((click, index) =>
    element('li', '', element('span', '', `Click ${index + 1}`), ...outcome(click, charges[0])),
  );
  card.querySelector('.clicks').replaceChildren(...rows);
}

function drawScore(card, count) {
  if (count === 0) return card.querySelector('.score').replaceChildren();
  const times = ['once', 'twice'][count - 1] ?? `${count} times`;
  const tone = count > 1 ? 'bad' : 'good';
  showScore(card, `$${count * PRICE}`, `paid for a $${PRICE} order`, tone, `charged ${times}`);
}

function outcome({ charge, replayed, failed }, firstCharge) {
  if (failed) return [element('b', 'neutral', 'not confirmed')];
  if (!charge) return [element('b', 'neutral', 'paying…')];
  const id = element('code', '', charge.slice(0, 8));
  if (replayed) return [id, element('b', 'neutral', 'replayed')];
  return [
    id,
    charge === firstCharge ? element('b', 'good', 'charged') : element('b', 'bad', 'charged again'),
  ];
}
