// Every string reaches the page through append or setAttribute, and so stays text.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

/** Makes an element from a tag with classes, as in "span.badge.good". Absent children are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes.length ? { class: classes.join(" ") } : {}, children);
}

export function svg(tag, attributes, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export const byId = (id) => document.getElementById(id);

/** Replaces an element's children only where they differ, which keeps the reader's selection and scrolling. */
export function show(parent, ...children) {
  patch(parent, [...el("div", ...children).childNodes]);
}

function patch(parent, nodes) {
  nodes.forEach((node, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(node);
    else if (node.nodeName !== "CANVAS" && old.cloneNode().isEqualNode(node.cloneNode())) patch(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

export function grid(headings, rows) {
  const head = headings.map((heading) => el("th", heading));
  const cell = (content, i) => build(el("td"), { "data-label": head[i].textContent }, [content]);
  return el("div.scroll", el("table", el("thead", el("tr", head)), el("tbody", rows.map((row) => el("tr", row.map(cell))))));
}

export const titled = (title, element) => build(element, { title }, []);
export const link = (id, text) => build(el("a"), { href: `#${id}` }, [text]);

/** Makes a badge that leads to a section of the page. */
export const notice = (tone, section, text) => build(el(`a.badge.${tone}`), { href: `#${section}` }, [text]);

export const figure = (label, value, note) => el("div", el("dt", label), el("dd", el("b", value), el("small", note)));

export const share = (part, all) => `${Math.floor((1000 * part) / all) / 10}%`;
export const whole = (n) => n.toLocaleString("en");
export const counted = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;
/** Cuts the middle out of a long name, since names often differ only at one end. */
export const short = (name) => (name.length > 40 ? `${name.slice(0, 20)}…${name.slice(-19)}` : name);

export function spec({ dtype, shape, ragged, late }) {
  const axes = [...(ragged ? [ragged] : []), ...(shape ?? [])];
  return `${dtype}${axes.length ? ` [${axes.join(", ")}]` : ""}${late ? ", late" : ""}`;
}

const formats = new Map(); // making one is slow

/** Writes a number with some significant digits. With more than three, "1,000.4" reads better than "1.0004K". */
export function brief(x, digits = 3) {
  if (x !== 0 && (Math.abs(x) < 1e-3 || Math.abs(x) >= 1e15)) return x.toExponential(digits > 3 ? digits - 1 : 1);
  if (!formats.has(digits)) formats.set(digits, new Intl.NumberFormat("en", { notation: digits > 3 ? "standard" : "compact", maximumSignificantDigits: digits }));
  return formats.get(digits).format(x);
}

/** Gives a function that writes the numbers of a range, with enough digits to tell them apart. */
export function scaleOf(low, high) {
  const digits = high > low ? Math.ceil(Math.log10(Math.max(-low, high) / (high - low))) + 2 : 6;
  return (x) => brief(x, Math.min(Math.max(digits, 3), 17));
}

export function bytes(n) {
  const power = Math.min(Math.floor(Math.log2(Math.max(n, 1)) / 10), 4);
  return `${+(n / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 100) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${+(seconds / 3600).toFixed(1)} h`;
}
