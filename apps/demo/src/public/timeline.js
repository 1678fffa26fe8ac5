import { element } from './panel.js';

const SLOW_MOTION = 1.5;

/** An axis of at most five steps, each a multiple of 100 ms, that has room for all of these visits. */
export function scaleFor(visits) {
  const longest = Math.max(...visits.map((visit) => visit.ended));
  const step = Math.ceil(longest / 500) * 100;
  return { step, end: Math.ceil(longest / step) * step };
}

/** Draws a row for each visit. `describe` gives the tone of its bar, and the `detail` and `outcome` beside it. */
export function drawTimeline(card, visits, scale, describe) {
  const rows = visits.map((visit, index) => row(nameOf(card, index), visit, describe(visit), scale));
  card.querySelector('.timeline').replaceChildren(...rows);
  drawAxis(card, scale);
}

/** Draws empty rows, so that what lies below the card does not move when the first results come. */
export function reserveTimeline(card, count) {
  const rows = Array.from({ length: count }, (_, index) =>
    element('li', '', element('span', 'caller', nameOf(card, index)), element('span', 'track')),
  );
  card.querySelector('.timeline').replaceChildren(...rows);
  drawAxis(card, { step: 200, end: 1000 });
}

function nameOf(card, index) {
  return `${card.querySelector('.timeline').dataset.row} ${index + 1}`;
}

function drawAxis(card, { step, end }) {
  const ticks = Array.from({ length: end / step + 1 }, (_, index) => index * step);
  const labels = element(
    'span',
    'ticks',
    ...ticks.map((ms) => element('span', '', element('span', 'tick', ms / 1000))),
  );
  card.querySelector('.axis').replaceChildren(labels, element('span', 'unit', 'seconds'));
  card.style.setProperty('--grid', `${(100 * step) / end}%`);
}

function row(name, { instance, asked, began, ended }, { tone, detail, outcome }, scale) {
  const track = element('span', 'track', bar('waiting', asked, began, scale), bar(tone, began, ended, scale));
  track.role = 'img';
  track.title = track.ariaLabel = `Waited ${began - asked} ms, then took ${ended - began} ms`;
  const result = element('span', 'result', `${detail} `, element('b', tone, outcome));
  result.style.animationDelay = `${ended * SLOW_MOTION}ms`;
  return element('li', '', element('span', 'caller', name, element('em', '', instance)), track, result);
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
