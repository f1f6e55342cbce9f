// The trace as typed arrays, indexed by task. Times are nanoseconds.

const ARRAY_TYPES = { i1: Int8Array, i2: Int16Array, i4: Int32Array, f8: Float64Array };
const NONE = -1;
const WORK_CATEGORIES = ["kernel", "function", "copy", "collective"];
const LABEL_TEXTS = ["name", "op", "span", "source", "shapes", "error", "note", "stack"];
const INCIDENTS = ["stall", "crash"];

const isUnfinished = (state) => state === "queued" || state === "running";

async function unpackColumns(contents, base64) {
  const text = atob(base64);
  const packed = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) packed[index] = text.charCodeAt(index);
  const stream = new Response(packed).body.pipeThrough(new DecompressionStream("deflate"));
  const buffer = await new Response(stream).arrayBuffer();

  const columns = {};
  let offset = 0;
  for (const { name, type, length } of contents) {
    columns[name] = new ARRAY_TYPES[type](buffer, offset, length);
    offset += Math.ceil(columns[name].byteLength / 8) * 8;
  }
  return columns;
}

/** The first index in [low, high) whose value is above `value`, or else `high`. */
function firstAbove(sorted, value, low = 0, high = sorted.length) {
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (sorted[middle] > value) high = middle;
    else low = middle + 1;
  }
  return low;
}

function indicesOf(values, value) {
  const found = [];
  for (let at = values.indexOf(value); at !== NONE; at = values.indexOf(value, at + 1)) {
    found.push(at);
  }
  return found;
}

function runningSum(steps) {
  const sums = new Float64Array(steps.length);
  for (let index = 0, sum = 0; index < steps.length; index++) sums[index] = sum += steps[index];
  return sums;
}

/** A quantity of each task, whose total over any run of tasks takes constant time. */
class Tally {
  constructor(count, quantity) {
    this.before = new Float64Array(count + 1);
    for (let task = 0; task < count; task++) {
      this.before[task + 1] = this.before[task] + quantity(task);
    }
    this.total = this.before[count];
  }

  over(first, last) {
    return this.before[last] - this.before[first];
  }

  has(task) {
    return this.over(task, task + 1) > 0;
  }

  /** The first task from `task` on that counts, going round at the end. */
  next(task) {
    const passed = this.before[task] < this.total ? this.before[task] : 0;
    return firstAbove(this.before, passed) - 1;
  }

  /** The last task before `task` that counts, where each counts for one. */
  previous(task) {
    return firstAbove(this.before, this.before[task] - 1) - 1;
  }
}

/** Each distinct text is sent once, and labels refer to it by its number. */
function unpackLabels({ texts, categories }, columns) {
  const labels = Array.from(columns["label.category"], (kind, index) => {
    const category = categories[kind];
    const isWork = WORK_CATEGORIES.includes(category);
    const label = { category, isWork, bytes: columns["label.bytes"][index] };
    for (const field of LABEL_TEXTS) label[field] = texts[columns[`label.${field}`][index]];
    return label;
  });
  // Where nothing is known to be work, as in a plain Chrome trace, every slice is summed.
  const hasWork = labels.some((label) => label.isWork);
  const briefs = briefNames(labels.map((label) => label.name));
  for (const label of labels) {
    label.brief = briefs.get(label.name);
    label.isWork ||= !hasWork && !INCIDENTS.includes(label.category);
  }
  return labels;
}

/** Steps and spans. Each of `bandPiles` is given its rows, which are runs of these. */
function unpackBands({ texts, bandPiles, summary }, columns) {
  const steps = new Map(summary.ranks.flatMap((rank) => rank.steps).map((step) => [step.id, step]));
  const bands = [];
  const add = (row) => {
    const index = bands.length;
    const parent = bands[columns.bandParent[index]];
    bands.push({
      index,
      row,
      parent,
      outermost: parent?.outermost ?? index,
      name: texts[columns.bandName[index]],
      step: steps.get(columns.bandStep[index]), // Its figures, if it is a step.
      start: columns.bandStart[index],
      end: columns.bandEnd[index],
    });
  };
  for (const owner of bandPiles) {
    owner.rows = owner.counts.map((count) => {
      const row = { owner, tier: "band", first: bands.length, last: bands.length + count };
      while (bands.length < row.last) add(row);
      return row;
    });
  }
  return bands;
}

/** Whether a band is `outer`, or a span within it. */
function isInside(band, outer) {
  while (band && band !== outer) band = band.parent;
  return band === outer;
}

class Model {
  constructor(described, columns) {
    this.described = described;
    this.columns = columns;
    this.count = columns.label.length;
    this.start = runningSum(columns.startStep);
    this.end = this.start.map((start, task) => start + columns.duration[task]);
    this.labels = unpackLabels(described, columns);
    this.bands = unpackBands(described, columns);
    this.bandOfStep = new Map(this.bands.filter((band) => band.step).map((it) => [it.step.id, it]));
    this.series = described.summary.ranks.flatMap(({ rank, series }) =>
      series.map((each) => ({ ...each, rank })));
    for (const series of this.series) {
      for (const id of series.steps) this.bandOfStep.get(id).series = series;
    }
    const slow = described.summary.findings.find((finding) => finding.kind === "slow_step");
    this.outlier = this.bandOfStep.get(slow?.step); // The band of the step that stands out, if any.
    this.batches = new Batches(this);
    // A service's steps are requests, which overlap or share batches. A loop's follow each other.
    const overlap = ({ name, counts }) => name === "steps" && counts.length > 3;
    this.isService = this.batches.exist || described.bandPiles.some(overlap);

    // A row is the run of tasks [first, last) on one level of a lane. They don't overlap.
    this.rows = [];
    let first = 0;
    this.lanes = described.lanes.map((each) => {
      const lane = { ...each, rows: [] };
      for (const [tier, count] of each.rows) {
        const row = { lane, tier, first, last: (first += count) };
        lane.rows.push(row);
        this.rows.push(row);
      }
      return lane;
    });
    this.rowEnds = this.rows.map((row) => row.last);
    this.stalls = this.rows
      .filter((row) => this.label(row.first).category === "stall")
      .flatMap(({ first, last }) => Array.from({ length: last - first }, (_, at) => first + at));

    this.memory = described.memory.map((device, index) => {
      const [inUse, reserved] = [columns[`inUse${index}`], columns[`reserved${index}`]];
      const highest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
      const time = runningSum(columns[`memoryStep${index}`]);
      const peak = highest(inUse);
      return { ...device, time, inUse, reserved, peak, top: Math.max(peak, highest(reserved), 1) };
    });

    this.path = runningSum(columns.pathStep);
    this.pathEnds = this.path.map((task) => this.end[task]);
    this.placeOnPath = new Int32Array(this.count).fill(NONE);
    this.path.forEach((task, place) => (this.placeOnPath[task] = place));
    this.critical = new Tally(this.count, (task) => this.placeOnPath[task] !== NONE);
    // Counted by place on the path: the hops that lead to another lane.
    const laneAt = (place) => this.row(this.path[Math.max(place, 0)]).lane;
    this.crossings = new Tally(this.path.length, (place) => laneAt(place) !== laneAt(place - 1));
    this.busy = new Tally(this.count, (task) => columns.duration[task]);
    this.unsuccessful = new Tally(this.count, (task) => columns.state[task] !== 0);
    this.failed = new Tally(this.count, (task) => this.state(task) === "failed");
  }

  label(task) {
    return this.labels[this.columns.label[task]];
  }

  state(task) {
    return this.described.states[this.columns.state[task]];
  }

  row(task) {
    return this.rows[firstAbove(this.rowEnds, task)];
  }

  neverStarted(task) {
    const isPoint = this.start[task] === this.end[task];
    return isPoint && ["queued", "skipped", "cancelled"].includes(this.state(task));
  }

  /** When it began to work: a collective first waits for its peers. */
  workStart(task) {
    return this.start[task] + this.columns.forPeers[task];
  }

  /** The ranks that never came to a collective, in words, or "". */
  absentees(task) {
    return (this.described.missingRanks[task] ?? []).map((rank) => `rank ${rank}`).join(", ");
  }

  isInBand(task, band) {
    return isInside(this.bands[this.columns.band[task]], band);
  }

  submitted(task) {
    const since = this.columns.sinceSubmit[task];
    return since === NONE ? null : this.start[task] - since;
  }

  /** When it became first in its stream, from where its waits are counted. */
  head(task) {
    return this.start[task] - Math.max(this.columns.sinceHead[task], 0);
  }

  /** What the task waited for once it was first in its stream, in order. */
  waits(task, lane = this.row(task).lane) {
    const { sinceReady, forPeers, reason } = this.columns;
    const start = this.start[task];
    const ready = start - Math.max(sinceReady[task], 0);
    return [
      { reason: this.described.reasons[reason[task]], start: this.head(task), end: ready },
      { reason: lane.foreign ? "unknown" : "worker", start: ready, end: start },
      { reason: "peers", start, end: start + forPeers[task] },
    ].filter((wait) => wait.end > wait.start);
  }

  /** One end of a dependency between streams. */
  flowEnd(flow, tasks) {
    const { flowReason, flowInferred } = this.columns;
    const reason = this.described.reasons[flowReason[flow]];
    return { task: tasks[flow], reason, inferred: flowInferred[flow] === 1 };
  }

  /** The tasks on other streams that it is ordered after, the latest to end first. */
  causes(task) {
    const { flowSource, flowTarget } = this.columns;
    const found = [];
    for (let flow = firstAbove(flowTarget, task - 1); flowTarget[flow] === task; flow++) {
      found.push(this.flowEnd(flow, flowSource));
    }
    return found.sort((a, b) => this.end[b.task] - this.end[a.task]);
  }

  /** The tasks on other streams that are ordered after it, the first to start first. */
  followers(task) {
    const { flowSource, flowTarget } = this.columns;
    const found = indicesOf(flowSource, task).map((flow) => this.flowEnd(flow, flowTarget));
    return found.sort((a, b) => this.start[a.task] - this.start[b.task]);
  }

  /** The failed task that a skipped one comes after, directly or through other skipped ones. */
  failureBefore(task) {
    const seen = new Set([task]);
    for (const each of seen) {
      if (this.state(each) === "failed") return each;
      if (this.state(each) !== "skipped") continue;
      for (const cause of this.causes(each)) seen.add(cause.task);
      const { lane, first } = this.row(each);
      if (lane.kind === "stream" && each > first) seen.add(each - 1);
    }
    return NONE;
  }

  /** The hop of the critical path that leads to the task at this place on it. */
  hop(place) {
    const task = this.path[place];
    const released = place ? this.pathEnds[place - 1] : this.described.start;
    const gap = Math.max(this.workStart(task) - released, 0);
    return { place, task, gap, inferred: this.columns.pathInferred[place] === 1 };
  }

  /** A function from a time to the number of the lane's tasks then submitted and unfinished. */
  depthOf(lane) {
    if (lane.depth === undefined) {
      const [submits, ends] = [[], []];
      for (let task = lane.rows[0].first; task < lane.rows.at(-1).last; task++) {
        if (this.submitted(task) === null) continue;
        submits.push(this.submitted(task));
        if (!isUnfinished(this.state(task))) ends.push(this.end[task]);
      }
      const [ins, outs] = [submits, ends].map((times) => new Float64Array(times).sort());
      let deepest = 0;
      for (let arrived = 0, left = 0; arrived < ins.length; arrived++) {
        while (outs[left] <= ins[arrived]) left++;
        deepest = Math.max(deepest, arrived + 1 - left);
      }
      lane.depth = { deepest, at: (time) => firstAbove(ins, time) - firstAbove(outs, time) };
    }
    return lane.depth;
  }

  search(query, scope = null) {
    return findTasks(this, query, scope);
  }
}
