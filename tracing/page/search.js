// Finds tasks by what is said about them, and puts the matches in order.

const MOST_TERMS = 16;
const IN_SELECTION = "in:selection";
// The other words that the page and the summary have for a category.
const CATEGORY_WORDS = {
  kernel: "kernels",
  function: "functions",
  copy: "copies",
  stall: "stalls",
  collective: "collectives communication comm comms",
};
const EXACT_FIELDS = ["name", "op", "source", "state"];

// A term is an optional `field:`, then a quoted phrase, or a word with the number after it, if any.
const TERM = new RegExp(
  String.raw`(?:(${EXACT_FIELDS.join("|")}):(?=\S))?(?:("(?:[^"\\]|\\.)*")|(\S+(?:\s+\d+(?!\S))?))`,
  "g",
);

/** The query for the tasks whose field is exactly this text. */
const exactQuery = (field, text) => `${field}:${JSON.stringify(text)}`;

function unquote(quoted) {
  try {
    return JSON.parse(quoted);
  } catch {
    return quoted.slice(1, -1);
  }
}

/**
 * The source of a regular expression that finds a text. A number matches only as a whole, so
 * "step 1" finds "ProfilerStep#1" but not "step 10".
 */
function patternFor(text, isPhrase) {
  let pattern = text.slice(0, 1000).replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  // Libraries spell one thing "all_reduce", "all-reduce" and "AllReduce".
  if (!isPhrase) pattern = pattern.replace(/(?<=[a-z])[-_]?(?=[a-z])/gi, "[-_]?");
  return pattern.replace(/\s+(?=\d)/g, "[\\s#_]*").replace(/^\d/, "(?<!\\d)$&");
}

/** A term's tests of a label, of a lane, of a state and of any other text. One has to pass. */
function testsOf([, field, quoted, word]) {
  const text = quoted ? unquote(quoted) : word;
  const isState = (state) =>
    state === text.toLowerCase() || (text.toLowerCase() === "unfinished" && isUnfinished(state));
  if (field === "state") return { state: isState };
  if (field) return { label: (label) => label[field] === text };

  const pattern = patternFor(text, Boolean(quoted));
  const inside = new RegExp(pattern.replace(/\d$/, "$&(?!\\d)"), "i");
  const whole = new RegExp(`(?<!\\w)${pattern}(?!\\w)`, "i");
  return {
    label: (label) =>
      whole.test(`${label.category} ${CATEGORY_WORDS[label.category] ?? ""}`) ||
      LABEL_TEXTS.some((each) => inside.test(label[each])),
    lane: (lane) =>
      whole.test(lane.name) || (/\d/.test(text) && whole.test(lane.device)) ||
      text.toLowerCase().replace(/\s+/, " ") === `rank ${lane.rank}`,
    state: isState,
    text: (text) => inside.test(text),
  };
}

/** The tasks that match every term of the query. `scope` is what IN_SELECTION stands for. */
function findTasks(model, query, scope) {
  const written = [...query.matchAll(TERM)].slice(0, MOST_TERMS);
  const terms = written.filter(([term]) => term !== IN_SELECTION).map(testsOf);
  // Each distinct label, lane, state and band is tested once, and gets a bit for each term.
  const bits = (kind) => (item) =>
    terms.reduce((passed, tests, bit) => passed | (tests[kind]?.(item) ? 1 << bit : 0), 0);
  const byLabel = model.labels.map(bits("label"));
  const byState = model.described.states.map(bits("state"));
  const byBand = model.bands.map((band) => band.name).map(bits("text"));
  const { label, state, band, itemBatch, itemError } = model.columns;
  const byServed = model.batches.servedBits((served) => byBand[served.outermost]);
  const byItems = new Int32Array(itemBatch.length && model.count);
  itemBatch.forEach((batch, item) => {
    const error = model.described.texts[itemError[item]];
    if (error) byItems[batch] |= bits("text")(error);
  });

  const found = new Uint8Array(model.count);
  for (const { lane, first, last } of model.rows) {
    const byLane = bits("lane")(lane);
    for (let task = first; task < last; task++) {
      const byStep = band[task] === NONE ? 0 : byBand[model.bands[band[task]].outermost];
      const asBatch = itemBatch.length && byServed(task) | byItems[task];
      const passed = byLane | asBatch | byStep | byLabel[label[task]] | byState[state[task]];
      found[task] = passed === (1 << terms.length) - 1;
    }
  }
  if (terms.length === written.length) return new Tally(model.count, (task) => found[task]);

  const counted = new Uint8Array(model.count);
  for (const row of model.rows) {
    forWorkIn(model, row, scope ?? wholeScope(model), (task) => (counted[task] = found[task]));
  }
  return new Tally(model.count, (task) => counted[task]);
}

/** A tally's tasks, by "time" or by "duration". There may be millions, so none are sorted. */
class Matches {
  constructor(model, tally, order) {
    this.tally = tally;
    this.tasks = new Int32Array(this.tally.total);
    this.duration = 0;
    for (let task = 0, count = 0; count < this.tasks.length; task++) {
      if (!this.tally.has(task)) continue;
      this.tasks[count++] = task;
      this.duration += model.columns.duration[task];
    }
    const [key, sign] = order === "duration" ? [model.columns.duration, -1] : [model.start, 1];
    this.compare = (a, b) => sign * (key[a] - key[b]) || a - b;
  }

  get length() {
    return this.tasks.length;
  }

  /** The matches from the place `from` up to the place `to`, as an array's `slice` gives them. */
  slice(from, to) {
    let best = [];
    let worst = NONE;
    for (const task of this.tasks) {
      if (worst !== NONE && this.compare(task, worst) > 0) continue;
      if (best.push(task) < 2 * to) continue;
      best = best.sort(this.compare).slice(0, to);
      worst = best.at(-1);
    }
    return best.sort(this.compare).slice(from, to);
  }

  /** How many matches come before a task. */
  placeOf(task) {
    return this.tasks.reduce((count, other) => count + (this.compare(other, task) < 0), 0);
  }

  /** The match after a task (direction 1) or before it (-1), going round at the ends. */
  beside(task, direction) {
    const sooner = (a, b) => (direction * this.compare(a, b) < 0 ? a : b);
    const isBeyond = (other) => direction * this.compare(other, task) > 0;
    const beyond = task === NONE ? [] : this.tasks.filter(isBeyond);
    return (beyond.length ? beyond : this.tasks).reduce(sooner);
  }
}
