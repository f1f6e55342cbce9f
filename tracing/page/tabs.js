// The tables under the drawing. A tab that is given no parts is not offered.

const TABS = {
  changes: "Changes",
  steps: "Steps",
  stalls: "Stalls",
  streams: "Streams",
  kernels: "Kernels",
  path: "Path",
  found: "Found",
};
const ORDERS = { time: "by time", duration: "by duration" };
const GROUPINGS = { name: "by name", op: "by op", source: "by line" };
const SUBJECTS = { kernels: "kernels", steps: "steps", waits: "waits", totals: "totals" };

const lead = (...parts) => element("p.lead", ...parts);

/** The largest of the reasons for waiting, which are given in microseconds. */
function mainReason(idle) {
  const [why, time] = longestFirst(idle)[0] ?? [];
  return why && element("span", `${formatReason(why)} `, muted(formatMicroseconds(time)));
}

/** The stalls of the event loop, summed by the line that held it. */
function stallsTab({ described: { summary, taskById } }) {
  const all = summary.ranks.flatMap(({ rank, stalls }) => stalls.map((it) => ({ ...it, rank })));
  if (!all.length) return [];
  const longest = (line, content) => link({ task: taskById[line.longest] }, content);
  const name = (line) => {
    const words = [line.note, line.source].filter(Boolean).join(line.note ? ", held at " : "");
    return longest(line, fitted(words || "no known line"));
  };
  const each = ({ source, stalls }) =>
    link({ q: `stalls ${exactQuery("source", source)}`, order: "duration" }, formatCount(stalls));
  const columns = [
    ["line", "name", name],
    summary.ranks.length > 1 && ["rank", "number", ({ rank }) => String(rank)],
    ["stalls", "number", each],
    ["in all", "number", (line) => formatMicroseconds(line.total_us)],
    ["longest", "number", (line) => longest(line, formatMicroseconds(line.max_us))],
  ];
  return [
    lead(muted("While these lines held the event loop, nothing else on it could go on.")),
    table(columns, all.sort((a, b) => b.total_us - a.total_us)),
  ];
}

function rankHeading(rank, summary) {
  const remarks = [];
  if (rank.overlap_pct !== null) {
    const exposed = formatMicroseconds(rank.exposed_communication_us);
    remarks.push(`${exposed} of communication exposed, ${rank.overlap_pct.toFixed(1)}% overlapped`);
  }
  if (rank.rank === summary.straggler) {
    remarks.push(`kept the others waiting ${formatMicroseconds(rank.kept_waiting_us)}`);
  }
  const remark = muted(remarks.map((text) => ` · ${text}`).join(""));
  return element("span", element("b", `Rank ${rank.rank}`), remark);
}

function streamsTab({ described: { summary, ranked } }) {
  const items = summary.ranks.filter((rank) => rank.streams.length).flatMap((rank) => {
    const severalDevices = new Set(rank.streams.map((stream) => stream.device)).size > 1;
    const named = (stream) => ({ ...stream, name: `${stream.device}: ${stream.name}` });
    const streams = severalDevices ? rank.streams.map(named) : rank.streams;
    return ranked || rank.overlap_pct !== null ? [rankHeading(rank, summary), ...streams] : streams;
  });
  const bar = (stream) =>
    timeBar([["kernel", "busy", stream.busy_us]], stream.idle_by_reason_us, summary.duration_us);
  const columns = [
    ["stream", "name.medium", (stream) => fitted(briefLane(stream.name), stream.name)],
    ["tasks", "number", (stream) => formatCount(stream.tasks)],
    ["busy", "number", (stream) => formatMicroseconds(stream.busy_us)],
    ["", "chart.wide", bar],
    ["waited for", "left", (stream) => mainReason(stream.idle_by_reason_us)],
  ];
  return [items.length > 0 && table(columns, items), threadsTable(summary)];
}

/** The host's threads, of the ranks that have no streams. */
function threadsTable({ ranks, duration_us: whole }) {
  const threads = ranks.flatMap((rank) => rank.threads).sort((a, b) => b.busy_us - a.busy_us);
  return threads.length > 0 && table([
    ["thread", "name.medium", (thread) => fitted(thread.name)],
    ["process", "name.short.wide", (thread) => fitted(thread.process)],
    ["slices", "number", (thread) => formatCount(thread.slices)],
    ["busy", "number", (thread) => formatMicroseconds(thread.busy_us)],
    ["", "chart", ({ busy_us: busy }) => timeBar([["host", "busy", busy]], {}, whole)],
  ], threads);
}

/** The work in the view's band or range, or in the whole trace, by name, op or line. */
function kernelsTab(model, view, grouping) {
  const groups = groupWork(model, view.scope ?? wholeScope(model), grouping);
  // A host's slice can have the name of a kernel, and is not counted either.
  const shared = new Set(model.labels.flatMap((label) => (label.isWork ? [] : label[grouping])));
  const name = ({ key, label }) => {
    if (!key) return muted("not recorded");
    const within = view.scope || shared.has(key) ? ` ${IN_SELECTION}` : "";
    const place = { q: exactQuery(grouping, key) + within, order: "duration" };
    return link(place, fitted(grouping === "name" ? label.brief : key, key));
  };
  const whole = sumOf(groups, "time");
  const columns = [
    [GROUPINGS[grouping].replace("by ", ""), "name", name],
    ["tasks", "number", (group) => formatCount(group.tasks)],
    ["work", "number", (group) => formatDuration(group.time)],
    ["share", "number.wide", (group) => muted(formatShare(group.time, whole))],
    model.path.length > 0 &&
      ["on the path", "number.wide", ({ critical }) => critical > 0 && formatDuration(critical)],
  ];
  const where = view.band?.name ?? (view.range ? "the range" : "the whole trace");
  const isRecorded = ([field]) => model.labels.some((label) => label[field]);
  const offered = Object.fromEntries(Object.entries(GROUPINGS).filter(isRecorded));
  return [
    lead(muted(`In ${shorten(where, 40)}`), choice("by", offered, grouping)),
    groups.length > 0 && table(columns, groups),
  ];
}

/** The critical path backwards, from its end. */
function pathTab(model, selected) {
  const { path, placeOnPath } = model;
  if (!path.length) return [];
  const place = placeOnPath[selected] ?? NONE;
  const last = path.length - 1;
  const hops = {
    length: path.length,
    slice: (from, to) => Array.from({ length: to - from }, (_, at) => model.hop(last - from - at)),
  };
  const columns = [
    ["", "number", (hop) => muted(formatCount(hop.place + 1))],
    ["task", "name", ({ task }) => taskLink(model, task)],
    ["on", "left.wide", ({ task }) => muted(laneOf(model, task))],
    ["work", "number", ({ task }) => formatDuration(model.end[task] - model.workStart(task))],
    ["gap before", "number", ({ gap, inferred }) =>
      element("span", inferred && element("span.tag", "inferred"), formatDuration(gap))],
  ];
  const guesses = indicesOf(model.columns.pathInferred, 1).length;
  const remark = guesses ? `, with ${counted(guesses, "inferred wait")}` : "";
  const ends = element(
    "span.choice",
    link({ task: path[0] }, "its start"),
    link({ task: path.at(-1) }, "its end"),
  );
  return [
    lead(muted(`${counted(path.length, "task")} from the last back${remark}`), ends),
    table(columns, hops, {
      placeOf: ({ task }) => `task ${task}`,
      wanted: place === NONE ? NONE : last - place,
    }),
  ];
}

function laneOf(model, task) {
  const { name, rank } = model.row(task).lane;
  const severalRanks = model.described.summary.ranks.length > 1;
  return shorten(briefLane(name), 24) + (severalRanks ? `, rank ${rank}` : "");
}

function matchesTab(model, matches, order) {
  const { end } = model.described;
  const moment = (time) => formatMoment(time, Math.max(end / 1e4, 1), end);
  const columns = [
    ["task", "name", (task) => taskLink(model, task)],
    ["on", "left.wide", (task) => muted(laneOf(model, task))],
    ["from", "number", (task) => muted(moment(model.start[task]))],
    ["took", "number", (task) =>
      model.neverStarted(task) ? model.state(task) : formatDuration(model.columns.duration[task])],
  ];
  const total = `${formatCount(matches.length)} found, ${formatDuration(matches.duration)} in all`;
  return [
    lead(muted(total), choice("order", ORDERS, order)),
    matches.length > 0 && table(columns, matches, { placeOf: (task) => `task ${task}` }),
  ];
}

/** What changed since an earlier trace, by step, kernel and wait reason, the largest first. */
function changesTab({ described: { changes } }, subject) {
  if (!changes) return [];
  const briefs = briefNames(changes.kernels.map((kernel) => kernel.name));
  const severalRanks = new Set(changes.steps.map((step) => step.rank)).size > 1;
  const kernelName = ({ name, tasks }) => {
    const text = fitted(briefs.get(name), name);
    return tasks[1] ? link({ q: exactQuery("name", name), order: "duration" }, text) : text;
  };
  const stepName = ({ name, rank }) => fitted(severalRanks ? `${name}, rank ${rank}` : name);
  const totals = ["duration", "compute", "communication", "exposed communication"].map((name) => ({
    name,
    times: changes[`${name.replace(" ", "_")}_us`],
  }));
  const [items, nameOf, field] = {
    kernels: [changes.kernels, kernelName, "total_us"],
    steps: [changes.steps, stepName, "pace_us"],
    waits: [changes.waits, (wait) => formatReason(wait.reason), "idle_us"],
    totals: [totals, (total) => total.name, "times"],
  }[subject];
  const change = (times) => {
    const verdict = times[1] > times[0] ? "slower" : times[1] < times[0] ? "faster" : "muted";
    return element(`span.${verdict}`, formatChange(times));
  };
  const counts = ({ tasks }) => muted([...new Set(tasks)].map(formatCount).join(" → "));
  const columns = [
    ["", "name", nameOf],
    items[0]?.tasks && ["tasks", "number.wide", counts],
    ["before", "number", (item) => formatMicroseconds(item[field][0])],
    ["after", "number", (item) => formatMicroseconds(item[field][1])],
    ["change", "number", (item) => change(item[field])],
    ["", "number.wide", (item) => muted(formatRelativeChange(item[field]))],
  ];
  return [
    lead(muted("Since the earlier trace"), choice("changes", SUBJECTS, subject)),
    table(columns, items),
  ];
}
