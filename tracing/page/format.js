// Quantities and names as text.

const TIME_UNITS = [["s", 1e9], ["ms", 1e6], ["µs", 1e3], ["ns", 1]];
const BYTE_UNITS = [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10], ["B", 1]];
const REASON_WORDS = { worker: "no free worker", host: "nothing submitted" };

function unitFor(value, units) {
  return units.find(([, size]) => Math.abs(value) >= size) ?? units.at(-1);
}

function formatQuantity(value, units) {
  if (value === 0) return "0";
  const [unit, size] = unitFor(value, units);
  const scaled = value / size;
  const decimals = size === 1 || scaled >= 99.95 ? 0 : scaled >= 9.995 ? 1 : 2;
  return `${scaled.toFixed(decimals)} ${unit}`;
}

const formatDuration = (nanoseconds) => formatQuantity(nanoseconds, TIME_UNITS);
const formatMicroseconds = (microseconds) => formatDuration(microseconds * 1000);
const formatBytes = (bytes) => formatQuantity(bytes, BYTE_UNITS);
const formatCount = (count) => count.toLocaleString("en");
const formatReason = (reason) => REASON_WORDS[reason] ?? reason;
// A task that exists can wait for the host only while the call that launches it is still running.
const formatWait = (reason) => (reason === "host" ? "its launch call" : formatReason(reason));
const plural = (count, noun) => (count === 1 ? noun : `${noun}s`);
const counted = (count, noun) => `${formatCount(count)} ${plural(count, noun)}`;

function formatShare(part, whole) {
  const percent = (100 * part) / (whole || 1);
  return `${percent.toFixed(percent > 0 && percent < 0.95 ? 2 : 0)}%`;
}

/** How a time in microseconds changed, as in "+1.20 ms". */
function formatChange([before, after]) {
  const sign = after > before ? "+" : after < before ? "−" : "";
  return sign + formatMicroseconds(Math.abs(after - before));
}

function formatRelativeChange([before, after]) {
  if (!before || !after) return before ? "gone" : after ? "new" : "";
  return (after < before ? "−" : "+") + formatShare(Math.abs(after - before), before);
}

/** A moment, with as many decimals as tell apart two that are `step` apart. */
function formatMoment(nanoseconds, step, largest = nanoseconds) {
  const [unit, size] = unitFor(largest, TIME_UNITS);
  const decimals = Math.max(0, Math.ceil(Math.log10(size / step) - 1e-9));
  return `${(nanoseconds / size).toFixed(decimals)} ${unit}`;
}

/** Cuts out the middle of a text that is too long, since names often differ only at the end. */
function shorten(text, length) {
  if (text.length <= length) return text;
  const tail = length < 12 ? 0 : Math.floor(length / 3);
  return `${text.slice(0, length - tail - 1)}…${text.slice(text.length - tail)}`;
}

/** The text without each `open`...`close` and what is inside. */
function outsideOf(open, close, text) {
  let [kept, depth] = ["", 0];
  for (const character of text) {
    if (character === open) depth++;
    else if (character === close && depth) depth--;
    else if (!depth) kept += character;
  }
  return kept;
}

/** A C++ signature's readable forms, shortest first. Any other name has only itself. */
function formsOf(name) {
  const isQualified = name.includes("::") && /[>)]$/.test(name);
  // A long name with parameters, unlike JAX's "jit(main)" or "jit_train_step(15)".
  const hasParameters = /^\w{12,}\([a-z][^()]*\)$/i.test(name);
  const isSignature = name.startsWith("void ") || isQualified || hasParameters;
  if (!isSignature) return [name];
  const full = name.replace(/^void /, "").replaceAll("(anonymous namespace)::", "");
  const unqualified = full.replace(/\b\w+::/g, "");
  const bare = outsideOf("(", ")", outsideOf("{", "}", unqualified))
    .replace(/::operator|::| const\b/g, "")
    .replace(/ (?=>)/g, "")
    .replace(/^enable_if<.*?>type /, "");
  return [bare || name, unqualified, name];
}

/** A lane's name without the remark in brackets that profilers add, as in "thread 7 (python)". */
const briefLane = (name) => name.replace(/(?<=\S) ?\([^(]*\)$/, "");

/** A name that is short enough for a sentence. */
const shortName = (name) => shorten(formsOf(name)[0], 48);

/** Maps each name to the shortest of its forms that no other name has. */
function briefNames(names) {
  const forms = new Map([...new Set(names)].map((name) => [name, formsOf(name)]));
  const owners = new Map();
  for (const own of forms.values()) {
    for (const form of new Set(own)) owners.set(form, (owners.get(form) ?? 0) + 1);
  }
  const briefest = (own) => own.find((form) => owners.get(form) === 1) ?? own.at(-1);
  return new Map([...forms].map(([name, own]) => [name, briefest(own)]));
}
