// Make elements and spell values. A store's text only ever becomes text nodes, and never markup.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function svg(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

export const spell = (value) => String(value ?? "");
export const roughly = (value, digits = 5) => String(Number(value.toPrecision(digits)));
export const count = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => `${100 * share}%`;
export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
