// The trace as typed arrays, indexed by task. Times are nanoseconds.

const ARRAY_TYPES = { i1: Int8Array, i2: Int16Array, i4: Int32Array, f8: Float64Array };
const NONE = -1;
const LAST_WORK_CATEGORY = 3;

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

  /** The first task from `task` on that counts, going round at the end. */
  next(task) {
    const passed = this.before[task] < this.total ? this.before[task] : 0;
    return firstAbove(this.before, passed) - 1;
  }

  /** The last task before `task` that counts, going round at the start. */
  previous(task) {
    return firstAbove(this.before, (this.before[task] || this.total) - 1) - 1;
  }
}

class Model {
  constructor(described, columns) {
    this.described = described;
    this.columns = columns;
    this.count = columns.label.length;
    this.start = runningSum(columns.startStep);
    this.end = this.start.map((start, task) => start + columns.duration[task]);
    this.labels = described.labels.map(([name, kind, shapes, bytes, note, source, span, error]) => {
      const category = described.categories[kind];
      const isWork = kind <= LAST_WORK_CATEGORY;
      return { name, category, isWork, shapes, bytes, note, source, span, error };
    });

    // A row is the run of tasks [first, last) on one level of a lane. They don't overlap.
    this.rows = [];
    let first = 0;
    this.lanes = described.lanes.map((each) => {
      const lane = { ...each, rows: [] };
      for (const count of each.levels) {
        const row = { lane, level: lane.rows.length, first, last: (first += count) };
        lane.rows.push(row);
        this.rows.push(row);
      }
      return lane;
    });
    this.rowEnds = this.rows.map((row) => row.last);

    this.memory = described.memory.map((device, index) => {
      const [inUse, reserved] = [columns[`inUse${index}`], columns[`reserved${index}`]];
      const highest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
      const time = runningSum(columns[`memoryStep${index}`]);
      const peak = highest(inUse);
      return { ...device, time, inUse, reserved, peak, top: Math.max(peak, highest(reserved), 1) };
    });

    this.path = runningSum(columns.pathStep);
    this.pathEnds = this.path.map((task) => this.end[task]);
    const onPath = new Uint8Array(this.count);
    for (const task of this.path) onPath[task] = 1;
    this.critical = new Tally(this.count, (task) => onPath[task]);
    this.busy = new Tally(this.count, (task) => columns.duration[task]);
    this.troubled = new Tally(this.count, (task) => columns.state[task] !== 0);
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

  /** The tasks on other streams that it is ordered after, the latest to end first. */
  causes(task) {
    const { flowSource, flowTarget, flowReason } = this.columns;
    const found = [];
    for (let flow = firstAbove(flowTarget, task - 1); flowTarget[flow] === task; flow++) {
      found.push({ task: flowSource[flow], reason: this.described.reasons[flowReason[flow]] });
    }
    return found.sort((a, b) => this.end[b.task] - this.end[a.task]);
  }

  /** A function from a time to the number of the lane's tasks then submitted and unfinished. */
  depthOf(lane) {
    if (lane.depth === undefined) {
      const [submits, ends] = [[], []];
      for (let task = lane.rows[0].first; task < lane.rows.at(-1).last; task++) {
        if (this.submitted(task) === null) continue;
        submits.push(this.submitted(task));
        if (!["queued", "running"].includes(this.state(task))) ends.push(this.end[task]);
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

  /** The tasks whose text, or whose state, has the query in it. */
  search(query) {
    const has = (text) => text.toLowerCase().includes(query.toLowerCase());
    const labels = this.labels.map((l) => [l.name, l.span, l.source, l.shapes, l.error].some(has));
    const state = this.described.states.indexOf(query.toLowerCase());
    const columns = this.columns;
    return new Tally(this.count, (t) => labels[columns.label[t]] || columns.state[t] === state);
  }
}
