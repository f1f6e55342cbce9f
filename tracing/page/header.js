// What surrounds the drawing and never changes: the figures, the findings and the legend.

const HEADLINES = 2;

const allStreams = (summary) => summary.ranks.flatMap((rank) => rank.streams);
const sumOf = (items, field) => items.reduce((sum, item) => sum + item[field], 0);

function showHeader(model) {
  // A bar of a step's work has the colour of its tasks.
  const hasKernels = model.labels.some((label) => label.category === "kernel");
  const work = hasKernels && !model.isService ? "kernel" : "function";
  document.body.style.setProperty("--work", `var(--${work})`);
  fillWith("figures", figures(model));
  fillWith("findings", findingLinks(model).slice(0, HEADLINES));
  fillWith("legend", legend(model));
}

function figures({ described: { summary }, count, lanes, stalls, start, end, bandOfStep }) {
  // Slices that lie end to end are the parts of one stall, and ranks that share a loop each have it.
  const firstParts = stalls.filter((task, at) => start[task] !== end[stalls[at - 1]]);
  const blocked = new Set(firstParts.map((task) => start[task])).size;
  const streams = allStreams(summary);
  const figure = (number, noun) => element("span", element("b", formatCount(number)), ` ${noun}`);
  const counts = streams.length
    ? { task: sumOf(streams, "tasks"), stream: streams.length }
    : count === stalls.length
      ? { step: bandOfStep.size }
      : { slice: count, thread: lanes.length };
  const trouble = (place, number, noun) => {
    const node = link(place, figure(number, noun));
    node.classList.add("trouble");
    return number > 0 && node;
  };
  return [
    element("b", formatMicroseconds(summary.duration_us)),
    ...Object.entries(counts).map(([noun, number]) => figure(number, plural(number, noun))),
    ...["failed", "unfinished"].map((it) => trouble({ q: `state:${it}` }, sumOf(streams, it), it)),
    trouble({ tab: "stalls" }, blocked, plural(blocked, "stall")),
  ];
}

/** What the reader should see first, each a link to where it can be seen. */
function findingLinks(model) {
  const { summary, changes } = model.described;
  const found = summary.findings.map((finding) => {
    const text = finding.text.replace(/(?<=\d) us\b/g, " µs");
    const sentence = link(placeOf(model, finding), text);
    const node = element("span.finding", sentence, blameLink(model, finding));
    node.classList.toggle("trouble", finding.kind === "hang" || finding.kind === "failure");
    return node;
  });
  const plain = (node) => element("span.finding", node);
  if (changes) found.unshift(plain(link({ tab: "changes" }, describeChanges(changes))));
  const isCalm = !found.some((node) => node.matches(".trouble"));
  const room = isCalm ? Math.max(HEADLINES - found.length, 0) : 0;
  return [...found, ...plainFacts(model).slice(0, room).map(plain)];
}

function placeOf({ described: { taskById }, bandOfStep, path, columns }, finding) {
  const { kind, task, step, stall } = finding;
  if (kind === "slow_launch") return { task: columns.launcher[taskById[task]] };
  if (kind === "loop_blocked") return { task: taskById[stall], tab: "stalls" };
  if (step !== null) return { band: bandOfStep.get(step).index, tab: "steps" };
  if (task !== null) return { task: taskById[task] };
  return { tab: path.length ? "path" : "kernels" };
}

/** After the finding of a slow step, a link to the task, the batch or the stall that it blames. */
function blameLink(model, finding) {
  const task = model.described.taskById[finding.stall ?? finding.task];
  if (finding.kind !== "slow_step" || task === undefined) return null;
  const isBatch = model.batches.itemsOf(task).length > 0;
  const noun = finding.stall !== null ? "stall" : isBatch ? "batch" : "task";
  const node = link({ ...placeOf(model, finding), task }, `Show the ${noun}`);
  node.classList.add("blamed");
  return node;
}

function describeChanges({ duration_us: duration, kernels: [kernel] }) {
  const [before, after] = duration.map(formatMicroseconds);
  const run = `The run took ${after}, against ${before} before (${formatRelativeChange(duration)})`;
  if (!kernel || kernel.total_us[0] === kernel.total_us[1]) return `${run}.`;
  return `${run}; ${shortName(kernel.name)} changed most, by ${formatChange(kernel.total_us)}.`;
}

/** For where little stands out: much exposed communication, the busiest stream, the top kernel. */
function plainFacts({ described: { summary } }) {
  const streams = allStreams(summary).sort((a, b) => b.busy_us - a.busy_us);
  const [kernel] = summary.top_kernels;
  const facts = [];
  const exposed = sumOf(summary.ranks, "exposed_communication_us");
  if (exposed > 0.1 * (exposed + sumOf(summary.ranks, "compute_us"))) {
    const all = formatMicroseconds(sumOf(summary.ranks, "communication_us"));
    const text = `Communication takes ${all}, of which ${formatMicroseconds(exposed)} is exposed.`;
    facts.push(link({ q: "collective", order: "duration" }, text));
  }
  if (streams.length) {
    const name = shorten(streams[0].name, 32);
    const subject = streams.length > 1 ? `The busiest stream, ${name},` : "The stream";
    const share = formatShare(streams[0].busy_us, summary.duration_us);
    const [why] = longestFirst(streams[0].idle_by_reason_us)[0] ?? [];
    const hasRest = why && why !== "unknown" && share !== "100%";
    const rest = hasRest ? `; the rest is mostly “${formatReason(why)}”` : "";
    facts.push(link({ tab: "streams" }, `${subject} works ${share} of the time${rest}.`));
  }
  if (kernel) {
    const work = `${formatMicroseconds(kernel.total_us)} in ${counted(kernel.tasks, "task")}`;
    const place = { q: exactQuery("name", kernel.name), order: "duration" };
    facts.push(link(place, `${shortName(kernel.name)} has the most work: ${work}.`));
  }
  return facts;
}

function legend({ described, labels, columns, path, outlier }) {
  const { summary, categories, reasons, states } = described;
  const used = new Set(labels.map((label) => label.category));
  const waits = new Set(allStreams(summary).flatMap((each) => Object.keys(each.idle_by_reason_us)));
  const kinds = categories.filter((kind) => used.has(kind) && kind !== "crash");
  const whys = reasons.filter((why) => waits.has(why));
  const markKey = (state) => {
    const mark = swatch(markColour(state), "span.swatch.mark");
    mark.append(STATE_MARKS[state]);
    return element("span", mark, state);
  };
  const isInferred = columns.flowInferred.includes(1) || columns.pathInferred.includes(1);
  return [
    ...kinds.map((it) => element("span", swatch(it), it === "stall" ? "loop blocked" : it)),
    outlier && element("span", swatch("outlier"), "slowest step"),
    path.length > 0 && lineKey("critical", "critical path"),
    isInferred && element("span", element("span.swatch.dashed"), "inferred wait"),
    ...whys.map((why) => lineKey(`why-${why}`, formatReason(why))),
    ...states.filter((_, number) => number && columns.state.includes(number)).map(markKey),
  ];
}
