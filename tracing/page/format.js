// Quantities as text, and elements that hold text without ever parsing it.

const TIME_UNITS = [["s", 1e9], ["ms", 1e6], ["µs", 1e3], ["ns", 1]];
const BYTE_UNITS = [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10], ["B", 1]];
const REASON_WORDS = { worker: "no free worker", host: "nothing submitted" };

function unitFor(value, units) {
  return units.find(([, size]) => Math.abs(value) >= size) ?? units.at(-1);
}

function formatQuantity(value, units) {
  const [unit, size] = unitFor(value, units);
  const scaled = value / size;
  const decimals = size === 1 || scaled >= 100 ? 0 : scaled >= 10 ? 1 : 2;
  return `${scaled.toFixed(decimals)} ${unit}`;
}

const formatDuration = (nanoseconds) => formatQuantity(nanoseconds, TIME_UNITS);
const formatMicroseconds = (microseconds) => formatDuration(microseconds * 1000);
const formatBytes = (bytes) => formatQuantity(bytes, BYTE_UNITS);
const formatCount = (count) => count.toLocaleString("en");
const formatReason = (reason) => REASON_WORDS[reason] ?? reason;

/** A moment, with as many decimals as tell apart two that are `step` apart. */
function formatMoment(nanoseconds, step, largest = nanoseconds) {
  const [unit, size] = unitFor(largest, TIME_UNITS);
  const decimals = Math.max(0, Math.ceil(Math.log10(size / step) - 1e-9));
  return `${(nanoseconds / size).toFixed(decimals)} ${unit}`;
}

function shorten(text, length) {
  return text.length > length ? `${text.slice(0, length - 1)}…` : text;
}

/** `element("td.name", "text", child)`. Children that are false or null are left out. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

const byId = (id) => document.getElementById(id);
