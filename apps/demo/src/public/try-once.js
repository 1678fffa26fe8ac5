import { run, showScore } from './panel.js';
import { request } from './request.js';

const panel = document.querySelector('#try-once');

panel.querySelector('button').addEventListener('click', () => run(panel, 'Sending…', sendBoth));

async function sendBoth() {
  const answers = await Promise.all([send(), send()]);
  if (answers.every(({ status }) => status === 409)) {
    throw new Error(
      'Both requests got 409, because something else holds the lock, such as another tab. Try again in a moment.',
    );
  }
  // Either request may reach the lock first.
  answers.sort((a, b) => a.status - b.status);
  panel.querySelectorAll('.card').forEach((card, index) => draw(card, answers[index]));
}

async function send() {
  const sent = performance.now();
  const answer = await request('testLock?hold=1500', { expected: [409] });
  return { ...answer, took: Math.round(performance.now() - sent) };
}

function draw(card, { status, statusText, body, took }) {
  const verdict = status === 200 ? ['good', 'ran'] : ['neutral', 'did not run'];
  showScore(card, status, `${statusText}, after ${took} ms`, ...verdict);
  card.querySelector('samp').textContent = body.message ?? body;
}
