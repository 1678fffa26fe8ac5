/** Makes an element. Children that are strings become text, never markup. */
export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/** Fills a card's headline with a figure, the words after it, and a verdict in the given tone. */
export function showScore(card, figure, words, tone, verdict) {
  card
    .querySelector('.score')
    .replaceChildren(element('strong', '', figure), ` ${words} `, element('b', tone, verdict));
}

/** Shows the panel's problem, or with no message hides it. */
export function showProblem(panel, message = '') {
  Object.assign(panel.querySelector('.problem'), { textContent: message, hidden: !message });
}

/** Dims the panel's results and lays a notice over them, or with no notice shows them as current. */
export function showNotice(panel, notice = '') {
  panel.querySelector('.notice').textContent = notice;
  panel.querySelector('.results').classList.toggle('old', notice !== '');
}

/** Runs `work`, which draws the panel's results and may give a notice about them. One run at a time. */
export async function run(panel, notice, work) {
  if (panel.querySelector('.results').ariaBusy === 'true') return;
  setRunning(panel, true);
  showProblem(panel);
  showNotice(panel, notice);
  try {
    showNotice(panel, await work());
    panel.classList.add('has-results');
  } catch (error) {
    showProblem(panel, error.message);
    showNotice(panel, panel.matches('.has-results') ? 'These are earlier results' : '');
  } finally {
    setRunning(panel, false);
  }
}

function setRunning(panel, running) {
  panel.querySelector('.results').ariaBusy = running;
  // Not `disabled`, which would take the keyboard's focus away from the button.
  panel.querySelector('button').ariaDisabled = running;
}
