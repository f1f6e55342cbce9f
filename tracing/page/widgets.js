// The elements that panels are made of. They hold text without ever parsing it.

const ROWS_AT_ONCE = 100;
const NAME_TAIL = 14;

const byId = (id) => document.getElementById(id);

/** `element("td.name", "text", child)`. Children that are false, null or empty are left out. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

function fillWith(id, parts) {
  byId(id).replaceChildren(...parts.filter(Boolean));
}

/** A link to a place on this page, such as `{ task: 7 }`. address.js lists the keys. */
function link(place, ...children) {
  const node = element("a", ...children);
  node.setAttribute("href", `#${new URLSearchParams(place)}`);
  return node;
}

/** A name on one line, which loses its middle where there is too little room. */
function fitted(name, title = name) {
  const text = shorten(name, 300);
  const cut = text.length > 2 * NAME_TAIL ? -NAME_TAIL : text.length;
  const halves = [text.slice(0, cut), text.slice(cut)].filter(Boolean);
  const node = element("span.fitted", ...halves.map((half) => element("span", half)));
  node.title = shorten(title, 1000);
  return node;
}

/** Links that set `key` to each of the options, which map values to words. */
function choice(key, options, current) {
  return element("span.choice", ...Object.entries(options).map(([value, word]) => {
    const node = link({ [key]: value }, word);
    node.setAttribute("aria-current", value === current);
    return node;
  }));
}

function swatch(colour, selector = "span.swatch") {
  const node = element(selector);
  node.style.background = `var(--${colour})`;
  return node;
}

const muted = (text) => element("span.muted", text);
const lineKey = (colour, ...text) => element("span", swatch(colour, "span.swatch.thin"), ...text);
const longestFirst = (times) => Object.entries(times).sort((a, b) => b[1] - a[1]);

/** A wait's reason and its length in nanoseconds. */
function waitKey(reason, time, words = formatReason(reason)) {
  return lineKey(`why-${reason}`, `${words} `, muted(formatDuration(time)));
}

/** Microseconds by reason, one to a line. */
const waitKeys = (idle) => lines(longestFirst(idle).map(([why, us]) => waitKey(why, us * 1000)));

function lines(nodes) {
  return nodes.length > 0 && element("div", ...nodes.map((node) => element("div", node)));
}

/** A list of `[term, value]`, without those that have no value. */
function definitions(entries) {
  const pair = ([term, value]) => (value ? [element("dt", term), element("dd", value)] : []);
  return element("dl", ...entries.flatMap(pair));
}

/**
 * A bar whose full width stands for `whole`. Work is `[colour, word, microseconds]` and is drawn
 * thick. Idle time is microseconds by reason, and is drawn thin.
 */
function timeBar(work, idle, whole) {
  const waits = Object.entries(idle).map(([why, time]) => [`why-${why}`, formatReason(why), time]);
  const parts = [...work, ...waits].filter(([, , time]) => time > 0);
  const bar = element("div.bar");
  for (const part of parts) {
    const node = bar.appendChild(swatch(part[0], work.includes(part) ? "span.work" : "span"));
    node.style.width = `${(100 * part[2]) / whole}%`;
  }
  bar.title = parts.map(([, word, time]) => `${word}: ${formatMicroseconds(time)}`).join("\n");
  return bar;
}

/**
 * A table with a row for each item. An item that is an element is a subheading. A column is
 * `[heading, style, cell]`, where `cell` gives an item's content, or is false to be left out.
 *
 * `placeOf` names what a row stands for, by which it is shown as selected. Rows are made a hundred
 * at a time, starting with those that include the item at the index `wanted`.
 */
function table(columns, items, { placeOf = () => "", wanted = NONE } = {}) {
  columns = columns.filter(Boolean);
  const headings = columns.map(([heading, style]) => element(`th.${style}`, heading));
  const wide = (tag, content) => {
    const cell = Object.assign(element(tag, content), { colSpan: columns.length });
    return element("tr", cell);
  };
  const rowOf = (item) => {
    if (item instanceof Element) return wide("th", item);
    const cells = columns.map(([, style, cell]) => element(`td.${style}`, cell(item)));
    const row = element("tr", ...cells);
    row.dataset.place = placeOf(item);
    return row;
  };

  const [body, earlier, more] = ["tbody", "button", "button"].map((tag) => element(tag));
  const [head, foot] = [element("caption", earlier), element("tfoot", wide("td", more))];
  let first = Math.floor(Math.max(wanted, 0) / ROWS_AT_ONCE) * ROWS_AT_ONCE;
  let last = first;
  const extend = (from, to) => {
    to = Math.min(to, items.length);
    if (from < first) body.prepend(...items.slice(from, first).map(rowOf));
    if (to > last) body.append(...items.slice(last, to).map(rowOf));
    [first, last] = [from, to];
    earlier.textContent = `${formatCount(first)} before these`;
    more.textContent = `${formatCount(items.length - last)} more`;
    if (!first) head.remove();
    if (last === items.length) foot.remove();
  };
  earlier.addEventListener("click", () => extend(first - ROWS_AT_ONCE, last));
  more.addEventListener("click", () => extend(first, last + ROWS_AT_ONCE));
  const node = element("table", head, element("thead", element("tr", ...headings)), body, foot);
  extend(first, last + ROWS_AT_ONCE);
  return node;
}
