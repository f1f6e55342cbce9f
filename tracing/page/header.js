// What surrounds the drawing and never changes: the figures, the findings and the legend.

const HEADLINES = 2;

const allStreams = (summary) => summary.ranks.flatMap((rank) => rank.streams);
const sumOf = (items, field) => items.reduce((sum, item) => sum + item[field], 0);

function showHeader(model) {
  fillWith("figures", figures(model));
  fillWith("findings", findingLinks(model).slice(0, HEADLINES));
  fillWith("legend", legend(model));
}

function figures({ described: { summary }, count, lanes }) {
  const streams = allStreams(summary);
  const figure = (number, noun) => element("span", element("b", formatCount(number)), ` ${noun}`);
  const counts = streams.length
    ? { task: sumOf(streams, "tasks"), stream: streams.length }
    : { slice: count, thread: lanes.length };
  const trouble = (state) => {
    const node = link({ q: `state:${state}` }, figure(sumOf(streams, state), state));
    node.classList.add("trouble");
    return node;
  };
  return [
    element("b", formatMicroseconds(summary.duration_us)),
    ...Object.entries(counts).map(([noun, number]) => figure(number, plural(number, noun))),
    ...["failed", "unfinished"].filter((state) => sumOf(streams, state)).map(trouble),
  ];
}

/** What the reader should see first, each a link to where it can be seen. */
function findingLinks(model) {
  const { summary, changes } = model.described;
  const found = summary.findings.map((finding) => {
    const node = link(placeOf(model, finding), finding.text.replace(/(?<=\d) us\b/g, " µs"));
    node.classList.toggle("trouble", finding.kind === "hang" || finding.kind === "failure");
    return node;
  });
  if (changes) found.unshift(link({ tab: "changes" }, describeChanges(changes)));
  const isCalm = !found.some((node) => node.matches(".trouble"));
  const room = isCalm ? Math.max(HEADLINES - found.length, 0) : 0;
  return [...found, ...plainFacts(model).slice(0, room)];
}

function placeOf({ described, bands, path, columns }, { kind, task, step }) {
  if (kind === "slow_launch") return { task: columns.launcher[described.taskById[task]] };
  if (task !== null) return { task: described.taskById[task] };
  if (step === null) return { tab: path.length ? "path" : "kernels" };
  return { band: bands.findIndex((band) => band.step?.id === step), tab: "steps" };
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
    const rest = why && why !== "unknown" ? `; the rest is mostly “${formatReason(why)}”` : "";
    facts.push(link({ tab: "streams" }, `${subject} works ${share} of the time${rest}.`));
  }
  if (kernel) {
    const work = `${formatMicroseconds(kernel.total_us)} in ${counted(kernel.tasks, "task")}`;
    const place = { q: exactQuery("name", kernel.name), order: "duration" };
    facts.push(link(place, `${shortName(kernel.name)} has the most work: ${work}.`));
  }
  return facts;
}

function legend({ described: { summary, categories, reasons, states }, labels, columns, path }) {
  const used = new Set(labels.map((label) => label.category));
  const waits = new Set(allStreams(summary).flatMap((each) => Object.keys(each.idle_by_reason_us)));
  const kinds = categories.filter((kind) => used.has(kind));
  const whys = reasons.filter((why) => waits.has(why));
  const markKey = (state) => {
    const mark = swatch(markColour(state), "span.swatch.mark");
    mark.append(STATE_MARKS[state]);
    return element("span", mark, state);
  };
  const isInferred = columns.flowInferred.includes(1) || columns.pathInferred.includes(1);
  return [
    ...kinds.map((kind) => element("span", swatch(kind), kind)),
    path.length > 0 && lineKey("critical", "critical path"),
    isInferred && element("span", element("span.swatch.dashed"), "inferred wait"),
    ...whys.map((why) => lineKey(`why-${why}`, formatReason(why))),
    ...states.filter((_, number) => number && columns.state.includes(number)).map(markKey),
  ];
}
