// Sums the work in a scope: the whole trace, a range of time, or what a step or span launched.
//
// A scope is `{ from, to, has }`. It holds the part within its time of each task that `has` passes.

const everyTask = () => true;

function rangeScope(from, to) {
  return { from, to, has: everyTask };
}

function wholeScope({ described: { start, end } }) {
  return rangeScope(start, end);
}

function bandScope(model, own) {
  return { ...wholeScope(model), has: (task) => own.has(task) };
}

/** Calls `visit(task, start, end)` for the work of a row that is in the scope, in order of time. */
function forWorkIn(model, row, { from, to, has }, visit) {
  const { start, end } = model;
  // Times are whole nanoseconds, and a task of no length at the scope's edge is in it.
  for (let task = firstAbove(end, from - 1, row.first, row.last); task < row.last; task++) {
    if (start[task] > to) break;
    const [begins, ends] = [Math.max(start[task], from), Math.min(end[task], to)];
    const isIn = ends > begins || (start[task] === end[task] && !model.neverStarted(task));
    if (isIn && model.label(task).isWork && has(task)) visit(task, begins, ends);
  }
}

/** Disjoint stretches of time, in order. */
class Stretches {
  starts = [];
  ends = [];

  /** Adds one that starts no earlier than the last. */
  add(start, end) {
    const last = this.ends.length - 1;
    if (last >= 0 && start <= this.ends[last]) {
      this.ends[last] = Math.max(this.ends[last], end);
    } else {
      this.starts.push(start);
      this.ends.push(end);
    }
  }

  union(other) {
    if (!other.starts.length) return this;
    if (!this.starts.length) return other;
    const both = new Stretches();
    for (let a = 0, b = 0; a < this.starts.length || b < other.starts.length; ) {
      const ours = a < this.starts.length ? this.starts[a] : Infinity;
      const theirs = b < other.starts.length ? other.starts[b] : Infinity;
      if (ours < theirs) both.add(ours, this.ends[a++]);
      else both.add(theirs, other.ends[b++]);
    }
    return both;
  }

  get total() {
    return this.ends.reduce((sum, end, index) => sum + end - this.starts[index], 0);
  }
}

/** When a device's lanes did each kind of work in a scope, and how many tasks they ran. */
function stretchesOf(model, lanes, scope) {
  // A collective is "exchanging" once its peers are there.
  const kinds = ["compute", "collective", "exchanging", "copy", "other"];
  const nothing = () => Object.fromEntries(kinds.map((kind) => [kind, new Stretches()]));
  const all = nothing();
  let tasks = 0;
  for (const row of lanes.flatMap((lane) => lane.rows)) {
    const own = nothing();
    forWorkIn(model, row, scope, (task, start, end) => {
      const { category } = model.label(task);
      if (category === "kernel" || category === "function") own.compute.add(start, end);
      else (own[category] ?? own.other).add(start, end);
      const working = Math.max(start, model.workStart(task));
      if (category === "collective" && working < end) own.exchanging.add(working, end);
      tasks++;
    });
    for (const kind of kinds) all[kind] = all[kind].union(own[kind]);
  }
  return { tasks, ...all };
}

/** A device's figures in a scope, which mean what those of the summary do. */
function measureDevice(model, lanes, scope) {
  const { tasks, compute, collective, exchanging, copy, other } = stretchesOf(model, lanes, scope);
  // Any compute on the device hides communication, also that of another step.
  let hiding = compute;
  if (scope.has !== everyTask && collective.total) {
    const meanwhile = rangeScope(collective.starts[0], collective.ends.at(-1));
    hiding = stretchesOf(model, lanes, meanwhile).compute;
  }
  return {
    tasks,
    busy: [exchanging, copy, other].reduce((all, each) => all.union(each), compute).total,
    compute: compute.total,
    communication: collective.total,
    exposed: hiding.union(collective).total - hiding.total,
    copies: copy.total,
  };
}

/** The work in a scope by a field of its labels, such as "name", with the most work first. */
function groupWork(model, scope, field) {
  const [counts, times, critical] = [0, 1, 2].map(() => new Float64Array(model.labels.length));
  for (const row of model.rows) {
    forWorkIn(model, row, scope, (task, start, end) => {
      const label = model.columns.label[task];
      const worked = Math.max(end - Math.max(start, model.workStart(task)), 0);
      counts[label]++;
      times[label] += worked;
      if (model.critical.has(task)) critical[label] += worked;
    });
  }

  const groups = new Map();
  model.labels.forEach((label, index) => {
    if (!counts[index]) return;
    const key = label[field];
    if (!groups.has(key)) groups.set(key, { key, label, tasks: 0, time: 0, critical: 0 });
    const group = groups.get(key);
    group.tasks += counts[index];
    group.time += times[index];
    group.critical += critical[index];
  });
  return [...groups.values()].sort((a, b) => b.time - a.time);
}

/** A tally of the tasks that a band launched, with its batches and the parts of its graphs. */
function tasksOf(model, band) {
  const serves = model.batches.servedBits((other) => isInside(other, band));
  return new Tally(model.count, (task) => {
    const { isWork, category } = model.label(task);
    return (isWork || category === "part") && (serves(task) > 0 || model.isInBand(task, band));
  });
}

/** A tally of all tasks but the work on a band's rank that is not the band's own. */
function emphasisOn(model, band, own) {
  const standsOut = new Uint8Array(model.count).fill(1);
  for (const { lane, first, last } of model.rows) {
    if (lane.rank !== band.row.owner.rank) continue;
    for (let task = first; task < last; task++) {
      const { isWork, category } = model.label(task);
      if (isWork || category === "part") standsOut[task] = own.has(task);
    }
  }
  return new Tally(model.count, (task) => standsOut[task]);
}

/** From a band's start or its first task's, to its end or its last task's. */
function extentWithTasks(model, band, own) {
  let [from, to] = [band.start, band.end];
  for (const { first, last } of model.rows) {
    if (!own.over(first, last)) continue;
    from = Math.min(from, model.start[own.next(first)]);
    to = Math.max(to, model.end[own.previous(last)]);
  }
  return [from, to];
}
