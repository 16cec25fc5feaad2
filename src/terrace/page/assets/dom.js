// Making elements, and wording numbers. The scripts are joined in the order that document.py gives.
// Strings become text nodes here and are never parsed, so a program's names stay text.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) element.append(child);
  }
  return element;
}

function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const byId = (id) => document.getElementById(id);
const range = (count) => Array.from({ length: count }, (_, index) => index);
const percent = (share) => `${100 * share}%`;
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);

function counted(count, noun, plural = `${noun}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
}

function amount(bytes) {
  if (bytes === null || bytes === undefined) return "dynamic size";
  for (const [power, unit] of [[30, "GiB"], [20, "MiB"], [10, "KiB"]]) {
    if (bytes >= 2 ** power) return `${(bytes / 2 ** power).toFixed(1)} ${unit}`;
  }
  return `${bytes} B`;
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

function nothing(message) {
  return html("p", { class: "nothing" }, message);
}

/** Figures, each given as a label and a value. */
function figures(pairs) {
  const figure = ([label, value]) => html("div", {}, html("dt", {}, label), html("dd", {}, value));
  return html("dl", { class: "figures" }, pairs.map(figure));
}

/** Makes `items` one stop of the Tab key, within which the arrow keys move. */
function arrowKeys(items) {
  const steps = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };
  items.forEach((item, index) => {
    item.tabIndex = index ? -1 : 0;
    item.addEventListener("focus", () => {
      for (const other of items) other.tabIndex = other === item ? 0 : -1;
    });
    item.addEventListener("keydown", (event) => {
      const ends = { Home: 0, End: items.length - 1 };
      const next = items[ends[event.key] ?? index + steps[event.key]];
      if (!next || event.altKey) return;
      event.preventDefault();
      next.focus();
    });
  });
  return items;
}

/** Sets a true-or-false attribute on one of `items`, and clears it on the others. */
function markOnly(items, chosen, attribute) {
  items.forEach((item, index) => item.setAttribute(attribute, index === chosen));
}
