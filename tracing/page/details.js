// The details panel and the tooltip: about a task, a band, a range, or the whole trace.

const MOST_LINKS = 6;
const MOST_DEVICES = 16;
const BRIEF_LENGTH = 72;

const code = (text) => text && element("span.code", text);

/** The start of a text's first line. A text that this cuts is given in full below all the rest. */
function opening(text) {
  const [line] = text.slice(0, BRIEF_LENGTH).split("\n");
  return line === text ? text : `${line}…`;
}

/** A link to a task, which says where it ran if that isn't the lane `from`. */
function taskLink(model, task, from, remark = "") {
  const { lane } = model.row(task);
  const rank = from && lane.rank !== from.rank ? ` of rank ${lane.rank}` : "";
  const where = from && lane !== from ? ` on ${shorten(briefLane(lane.name), 24)}${rank}` : "";
  const { brief, name } = model.label(task);
  return link({ task }, fitted(brief, name), where + (remark && ` (${remark})`));
}

function someLinks(items, linkTo) {
  const rest = items.length - MOST_LINKS;
  const links = items.slice(0, MOST_LINKS).map(linkTo);
  return lines(rest > 0 ? [...links, muted(`and ${formatCount(rest)} more`)] : links);
}

/** What the details panel says while nothing is selected. */
function overview(model) {
  const { summary, taskById } = model.described;
  const path = !model.isService && summary.critical_path;
  const stuck = summary.unfinished.map((task) => {
    const [why] = longestFirst(task.waits_us)[0] ?? [];
    const waiting = why && (task.state === "queued" || why === "peers");
    const state = waiting ? `${task.state}, waiting: ${formatReason(why)}` : task.state;
    const text = `${shortName(task.name)} on ${task.stream} is ${state}`;
    const rank = summary.ranks.length > 1 && muted(` · rank ${task.rank}`);
    return element("p", link({ task: taskById[task.id] }, text), rank);
  });
  const further = findingLinks(model).slice(HEADLINES).map((node) => element("p", node));
  return [
    ...(model.isService && model.outlier ? describeOutlier(model) : []),
    further.length > 0 && element("h2", "Also found"),
    ...further,
    stuck.length > 0 && element("h2", "Unfinished"),
    ...stuck,
    path && element("h2", "Critical path"),
    path && definitions([
      ["work", `${formatMicroseconds(path.work_us)} in ${counted(path.tasks, "task")}`],
      ["between", waitKeys(path.gaps_us)],
      ["ends with", taskLink(model, model.path.at(-1))],
    ]),
    element("h2", "Notes"),
    ...summary.notes.map((note) => element("p.muted", note)),
    model.bandOfStep.size > 0 && element("p.muted", "Click a step to see where its time went."),
    element("p.muted", "Click a task to see what it waited for, or drag on the axis to measure."),
  ];
}

function describeOutlier(model) {
  const band = model.outlier;
  const heading = element("h2", "Slowest: ", link({ band: band.index }, shorten(band.name, 40)));
  return [heading, ...describeCauses(model, band)];
}

/** A task's details: all of them with their links, or those that suit a tooltip. */
function describeTask(model, task, complete) {
  const label = model.label(task);
  const state = model.state(task);
  const { lane } = model.row(task);
  const duration = model.end[task] - model.start[task];
  const moment = (time) => formatMoment(time, Math.max(1, Math.min(duration / 100, 1000)));
  const limited = (text) => (complete ? text : shorten(text, 300));
  const took = `${formatDuration(duration)}, from ${moment(model.start[task])}`;
  const waits = model.waits(task).map(({ reason, start, end }) =>
    waitKey(reason, end - start, formatWait(reason)));
  const band = model.bands[model.columns.band[task]];
  const step = model.bands[band?.outermost]?.step && model.bands[band.outermost];
  const submitted = complete ? model.submitted(task) : null;
  const depth = submitted !== null && formatCount(model.depthOf(lane).at(submitted));
  const isBatch = model.batches.itemsOf(task).length > 0;
  const searchFor = (field, text) =>
    label[field] && link({ q: exactQuery(field, label[field]) }, text);

  const entries = [
    ["state", state !== "ok" && element("b.trouble", state)],
    ["error", label.error && element("span.trouble", opening(label.error))],
    ["waits for", model.absentees(task)],
    ["took", !model.neverStarted(task) && label.category !== "crash" && took],
    ["waited", lines(waits)],
    ["source", searchFor("source", code(shorten(label.source, BRIEF_LENGTH)))],
    ["items", complete && itemLines(model, task)],
    ...(complete ? relatives(model, task, lane) : []),
    ["op", label.op !== label.name && searchFor("op", fitted(label.op))],
    ["shapes", code(limited(label.shapes))],
    [label.category === "stall" ? "held by" : "step", complete && step &&
      link({ band: step.index }, fitted(step.name))],
    ["span", label.span !== step?.name && limited(label.span)],
    ["submitted", depth && `${moment(submitted)}, queue depth ${depth}`],
    ["bytes", complete && label.bytes && formatBytes(label.bytes)],
    ["note", !isBatch && limited(label.note)],
    ["full name", complete && shorten(label.brief, 100) !== label.name && code(label.name)],
    ["full source", complete && !label.stack && label.source.length > BRIEF_LENGTH &&
      code(label.source)],
    ["full error", complete && opening(label.error) !== label.error &&
      element("span.trouble.error", label.error)],
  ];
  const place = model.described.ranked ? `${lane.name}, rank ${lane.rank}` : lane.name;
  return [
    complete && walkLinks(model, task),
    element("h3", swatch(label.category), shorten(label.brief, 100)),
    element("div.muted", `${(isBatch && label.note) || label.category} on ${place}`),
    definitions(entries),
    ...(complete && label.stack ? describeStack(label) : []),
  ];
}

/**
 * For a task on the critical path, links to its neighbours and its place there. The links come
 * before anything that differs between tasks, so that they stay under the pointer.
 */
function walkLinks({ path, placeOnPath, columns }, task) {
  const place = placeOnPath[task];
  const to = (task, text) => (task >= 0 ? link({ task }, text) : element("span.end", text));
  return place !== NONE && element(
    "p.walk",
    element("span.choice", to(path[place - 1], "← previous"), to(path[place + 1], "next →")),
    muted(`critical path, ${formatCount(place + 1)} of ${formatCount(path.length)}`),
    columns.pathInferred[place] === 1 && element("span.tag", "inferred"),
  );
}

/** The frames of a stall or a crash, from the innermost. The one that is blamed stands out. */
function describeStack({ stack, source }) {
  const frames = stack.split("\n").reverse().map((line) =>
    Object.assign(element(line === source ? "div.blamed" : "div.muted", line), { title: line }));
  return [element("h2", "Stack, innermost first"), element("div.stack.code", ...frames)];
}

/** Entries that link to the tasks that a task followed, launched, held up or spoilt. */
function relatives(model, task, lane) {
  const { launcher } = model.columns;
  const to = (other) => other !== NONE && taskLink(model, other, lane);
  const along = (flow) =>
    taskLink(model, flow.task, lane, flow.inferred ? `${flow.reason}, inferred` : flow.reason);
  const state = model.state(task);
  const skipsNext = state === "failed" && model.state(task + 1) === "skipped" &&
    model.failureBefore(task + 1) === task;
  return [
    ["because of", state === "skipped" && to(model.failureBefore(task))],
    ["skipped", skipsNext && to(task + 1)],
    [lane.foreign ? "launched by" : "in batch", launcher[task] !== NONE &&
      taskLink(model, launcher[task])],
    ["launched", someLinks(indicesOf(launcher, task), to)],
    ["after", someLinks(model.causes(task), along)],
    ["before", someLinks(model.followers(task), along)],
  ];
}

function describeStretch(from, to) {
  const moment = (time) => formatMoment(time, Math.max((to - from) / 1000, 1), to);
  return `from ${moment(from)} to ${moment(to)}`;
}

function describeBand(model, band, culprits) {
  const { name, row, step, start, end } = band;
  const outer = model.bands[band.outermost];
  const kind = step ? "step" : "span";
  const rank = model.described.ranked ? ` of rank ${row.owner.rank}` : "";
  const whole = step?.partial ? ", not all in the trace" : "";
  return [
    element("h3", swatch("accent"), shorten(name, 200)),
    element("div.muted", `${kind}${rank}, ${describeStretch(start, end)}${whole}`),
    ...(step ? describeCauses(model, band, culprits) : [definitions([
      ["took", formatDuration(end - start)],
      ["step", outer.step && link({ band: outer.index }, fitted(outer.name))],
    ])]),
  ];
}

function describeRange([from, to]) {
  return [
    element("h3", swatch("accent"), `A range of ${formatDuration(to - from)}`),
    element("div.muted", describeStretch(from, to)),
  ];
}

/** The selected band or range, and the work in it. */
function describeScope(model, view) {
  const { band, culprits, range } = view;
  const parts = band ? describeBand(model, band, culprits) : describeRange(range);
  return [...parts, sums(model, view)];
}

function deviceName(model, { rank, device }) {
  return model.described.ranked ? `Rank ${rank} · ${device}` : device;
}

/** What each device did in the selected band or range. */
function sums(model, { groups, scope }) {
  const measured = groups
    .map((group) => ({ group, ...measureDevice(model, group.lanes, scope) }))
    .filter((each) => each.tasks);
  if (!measured.length) return element("p.muted", "Nothing worked in it.");
  const time = (value) => value > 0 && formatDuration(value);
  const parts = measured.slice(0, MOST_DEVICES).flatMap((each) => [
    measured.length > 1 && element("h2", deviceName(model, each.group)),
    definitions([
      ["busy", `${formatDuration(each.busy)} in ${counted(each.tasks, "task")}`],
      ["compute", time(each.compute)],
      ["collectives", time(each.communication)],
      ["exposed", each.communication > 0 && formatDuration(each.exposed)],
      ["copies", time(each.copies)],
    ]),
  ]);
  const rest = measured.length - MOST_DEVICES;
  return element("div", ...parts, rest > 0 && muted(`and ${counted(rest, "more device")}`));
}

function describeMemory({ time, inUse, reserved }, moment) {
  const sample = firstAbove(time, moment) - 1;
  return [definitions([
    ["in use", formatBytes(inUse[sample] ?? 0)],
    ["reserved", formatBytes(reserved[sample] ?? 0)],
  ])];
}
