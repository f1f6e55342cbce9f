// Why a step took as long as it did: its time by cause, beside that of the typical step.

// In the order in which they are drawn. Any other cause has the colour of the reason of its name.
const CAUSE_COLOURS = {
  work: "work",
  communication: "collective",
  queue: "why-worker",
  batch: "why-batch",
  loop_blocked: "stall",
  awaits: "why-unknown",
  unrecorded: "why-host",
};

const GAPS_SEARCHED = 8;

const causeColour = (cause) => CAUSE_COLOURS[cause] ?? `why-${cause}`;
const formatPace = (step) => (step.partial ? "≥ " : "") + formatMicroseconds(step.pace_us);

/** A step's causes end to end, in a bar whose full width stands for `whole`. */
function causeBar({ described }, step, whole) {
  const causes = new Set([...Object.keys(CAUSE_COLOURS), ...Object.keys(step.causes_us)]);
  const part = (cause) => [causeColour(cause), described.causes[cause], step.causes_us[cause]];
  return timeBar([...causes].map(part), {}, whole);
}

/** The longest stretches of a band in which none of its own work ran, as `[from, to]`. */
function longestGaps(model, band, own) {
  const { compute, exchanging, copy } = stretchesOf(model, model.lanes, bandScope(model, own));
  const { starts, ends } = compute.union(exchanging).union(copy);
  return [band.start, ...ends]
    .map((from, at) => [Math.max(from, band.start), Math.min(starts[at] ?? Infinity, band.end)])
    .sort((a, b) => b[1] - b[0] - (a[1] - a[0]))
    .slice(0, GAPS_SEARCHED);
}

/** For each cause, the task, batch or stall that took most of a step's time so, and when. */
function findCulprits(model, band, own) {
  const most = {};
  const consider = (cause, task, from, to) => {
    if (!band.step.causes_us[cause]) return;
    const time = Math.min(to, band.end) - Math.max(from, band.start);
    if (time > (most[cause]?.time ?? 0)) most[cause] = { task, time, from, to };
  };
  // A wait costs the step nothing while other work of its own runs.
  const gaps = longestGaps(model, band, own);
  const considerWait = (cause, task, from, to) => {
    for (const gap of gaps) consider(cause, task, Math.max(from, gap[0]), Math.min(to, gap[1]));
  };
  for (let task = 0; task < model.count; task++) {
    if (!own.has(task) || !model.label(task).isWork) continue;
    const [start, working] = [model.start[task], model.workStart(task)];
    const talks = model.label(task).category === "collective";
    consider(talks ? "communication" : "work", task, working, model.end[task]);
    considerWait("peers", task, start, working);
    considerWait("queue", task, model.submitted(task) ?? start, start);
    for (const item of model.batches.itemsOf(task)) {
      if (!isInside(item.band, band)) continue;
      considerWait("batch", task, item.added, item.due);
      considerWait("queue", task, item.due, start);
    }
  }
  for (const stall of model.stalls) {
    const isOwnRank = model.row(stall).lane.rank === band.row.owner.rank;
    if (isOwnRank) consider("loop_blocked", stall, model.start[stall], model.end[stall]);
  }
  return most;
}

/** A step's time and the typical one's. A cause that has a culprit is a link to that. */
function describeCauses(model, band, culprits = {}) {
  const { step } = band;
  const typical = band.series && model.bandOfStep.get(band.series.typical);
  const usual = typical?.step.causes_us ?? {};
  const whole = Math.max(step.pace_us, typical?.step.pace_us ?? 0);
  const timed = (each, time) => element("div.timed", time, causeBar(model, each, whole));

  const name = (cause) => {
    const words = model.described.causes[cause];
    const culprit = culprits[cause] && link({ task: culprits[cause].task }, words);
    return element("span.cause", swatch(causeColour(cause)), culprit ?? words);
  };
  const columns = [
    ["", "name", name],
    [typical ? "this" : "", "number", (cause) => formatMicroseconds(step.causes_us[cause] ?? 0)],
    typical && ["typical", "number", (cause) => muted(formatMicroseconds(usual[cause] ?? 0))],
  ];
  const causes = new Set([step.causes_us, usual].flatMap(longestFirst).map(([cause]) => cause));
  return [
    definitions([
      ["took", timed(step, element("b", formatPace(step)))],
      ["typical", typical &&
        timed(typical.step, link({ band: typical.index }, formatPace(typical.step)))],
    ]),
    causes.size > 0 && table(columns, [...causes]),
    step.duration_us > step.pace_us && element(
      "p.muted",
      `It lasted ${formatMicroseconds(step.duration_us)} in all, some of it beside other steps.`,
    ),
  ];
}
