// The parts of the page that are text: figures, legend, tables, and a task's details.

const MOST_STREAMS = 300;
const MOST_CAUSES = 8;

function swatch(colour, selector = "span.swatch") {
  const node = element(selector);
  node.style.background = `var(--${colour})`;
  return node;
}

function lineKey(colour, text) {
  return element("span", swatch(colour, "span.swatch.thin"), text);
}

function link(text, action) {
  const node = element("button.link", shorten(text, 200));
  node.title = shorten(text, 1000);
  node.addEventListener("click", action);
  return node;
}

function definitions(entries) {
  const pair = ([term, value]) => (value ? [element("dt", term), element("dd", value)] : []);
  return element("dl", ...entries.flatMap(pair));
}

const longestFirst = (times) => Object.entries(times).sort((a, b) => b[1] - a[1]);
const allStreams = (summary) => summary.ranks.flatMap((rank) => rank.streams);
const total = (streams, field) => streams.reduce((sum, stream) => sum + stream[field], 0);

function showFigures({ summary }) {
  const streams = allStreams(summary);
  const figure = (value, noun, tag = "span") => element(tag, element("b", value), ` ${noun}`);
  const trouble = ["failed", "unfinished"].filter((state) => total(streams, state));
  byId("figures").replaceChildren(
    figure(formatMicroseconds(summary.duration_us), ""),
    figure(formatCount(total(streams, "tasks")), "tasks"),
    figure(formatCount(streams.length), streams.length === 1 ? "stream" : "streams"),
    ...trouble.map((state) => figure(formatCount(total(streams, state)), state, "span.trouble")),
  );
}

function showLegend({ summary, labels, categories, reasons }) {
  const used = new Set(labels.map((label) => categories[label[1]]));
  const waits = new Set(allStreams(summary).flatMap((each) => Object.keys(each.idle_by_reason_us)));
  const whys = reasons.filter((why) => waits.has(why));
  const kinds = categories.filter((category) => used.has(category));
  byId("legend").replaceChildren(
    ...kinds.map((category) => element("span", swatch(category), category)),
    ...(summary.critical_path ? [lineKey("critical", "critical path")] : []),
    ...whys.map((why) => lineKey(`why-${why}`, formatReason(why))),
  );
}

function timeBar(stream) {
  const idle = Object.entries(stream.idle_by_reason_us);
  const parts = [["kernel", "busy", stream.busy_us]];
  parts.push(...idle.map(([why, time]) => [`why-${why}`, formatReason(why), time]));
  const bar = element("div.bar");
  for (const [colour, , time] of parts) {
    const part = bar.appendChild(swatch(colour, "span"));
    part.style.flexGrow = (1000 * time) / (stream.busy_us + stream.idle_us || 1);
  }
  bar.title = parts.map(([, word, time]) => `${word}: ${formatMicroseconds(time)}`).join("\n");
  return bar;
}

function streamRow(stream, severalDevices) {
  const name = severalDevices ? `${stream.device}: ${stream.name}` : stream.name;
  // That nothing was submitted is the least telling reason, so any other that matters is named.
  const idle = longestFirst(stream.idle_by_reason_us);
  const matters = ([why, time]) => why !== "host" && time > stream.idle_us / 20;
  const telling = idle.find(matters) ?? idle[0];
  const row = element(
    "tr",
    element("td.name", name),
    element("td", formatCount(stream.tasks)),
    element("td", formatMicroseconds(stream.busy_us)),
    element("td", timeBar(stream)),
    element("td.left", telling && `${formatReason(telling[0])} `,
      telling && element("span.muted", formatMicroseconds(telling[1]))),
  );
  row.firstChild.title = name;
  return row;
}

function rankRow(rank, summary) {
  const remarks = [];
  if (rank.overlap_pct !== null) {
    remarks.push(`${rank.overlap_pct.toFixed(1)}% of communication overlapped`);
  }
  if (rank.rank === summary.straggler) {
    remarks.push(`kept the others waiting ${formatMicroseconds(rank.kept_waiting_us)}`);
  }
  const remark = element("span.muted", remarks.map((text) => ` · ${text}`).join(""));
  const cell = element("th", element("b", `Rank ${rank.rank}`), remark);
  cell.colSpan = 5;
  return element("tr", cell);
}

function showStreams({ summary, ranked }) {
  const body = element("tbody");
  let room = MOST_STREAMS;
  for (const rank of summary.ranks.filter((each) => each.streams.length)) {
    if (ranked || rank.overlap_pct !== null) body.append(rankRow(rank, summary));
    const severalDevices = new Set(rank.streams.map((stream) => stream.device)).size > 1;
    const shown = rank.streams.slice(0, Math.max(room, 0));
    body.append(...shown.map((stream) => streamRow(stream, severalDevices)));
    room -= rank.streams.length;
  }
  const headings = [["th", "stream"], ["th", "tasks"], ["th", "busy"], ["th.left", "busy and idle"],
    ["th.left", "waited for"]];
  const head = element("thead", element("tr", ...headings.map((each) => element(...each))));
  byId("streams").replaceChildren(element("h2", "Streams"), element("table", head, body));
  if (room < 0) byId("streams").append(element("p.muted", `and ${formatCount(-room)} more`));
}

function showKernels({ summary }, search) {
  const table = (kernels) => element("table", ...kernels.map((kernel) => element(
    "tr",
    element("td.name", link(kernel.name, () => search(kernel.name))),
    element("td.muted", `${formatCount(kernel.tasks)} ×`),
    element("td", formatMicroseconds(kernel.total_us)),
  )));
  byId("kernels").replaceChildren(element("h2", "Top kernels"), table(summary.top_kernels));
}

/** What the details panel says while no task is selected. */
function overview({ summary }) {
  const path = summary.critical_path;
  const parts = summary.unfinished.map((task) => {
    const [why] = longestFirst(task.waits_us)[0] ?? [];
    const waiting = why && (task.state === "queued" || why === "peers");
    const state = waiting ? `${task.state}, waiting: ${formatReason(why)}` : task.state;
    return element("p.trouble", `${shorten(task.name, 80)} on ${task.stream} is ${state}`);
  });
  if (parts.length) parts.unshift(element("h2", "Unfinished"));
  if (path) {
    const gaps = longestFirst(path.gaps_us);
    const leaders = path.top_kernels.slice(0, 3).map((kernel) => shorten(kernel.name, 40));
    parts.push(element("h2", "Critical path"), definitions([
      ["work", `${formatMicroseconds(path.work_us)} in ${formatCount(path.tasks)} tasks`],
      ["mostly", leaders.join(", ")],
      ...gaps.map(([why, time]) => [formatReason(why), formatMicroseconds(time)]),
    ]), element("br"));
  }
  const notes = [...summary.notes, "Click a task to see what it waited for."];
  return [...parts, ...notes.map((note) => element("p.muted", note))];
}

/** A task's details. Given `select`, they are complete, with links to the tasks it followed. */
function describeTask(model, task, select) {
  const label = model.label(task);
  const state = model.state(task);
  const { lane } = model.row(task);
  const duration = model.end[task] - model.start[task];
  const moment = (time) => formatMoment(time, Math.max(1, Math.min(duration / 100, 1000)));
  const neverStarted = duration === 0 && !["ok", "failed", "running"].includes(state);
  const lines = (nodes) => nodes.length && element("div", ...nodes.map((n) => element("div", n)));
  const code = (text) => text && element("span.code", shorten(text, 600));

  const waits = model.waits(task).map(({ reason, start, end }) =>
    lineKey(`why-${reason}`, `${formatReason(reason)} ${formatDuration(end - start)}`));
  const entries = [
    ["state", state !== "ok" && element("b.trouble", state)],
    ["error", label.error && element("span.trouble", shorten(label.error, 600))],
    ["took", !neverStarted && `${formatDuration(duration)}, from ${moment(model.start[task])}`],
    ["waited", lines(waits)],
  ];
  if (select) {
    const causes = model.causes(task);
    const links = causes.slice(0, MOST_CAUSES).map((cause) => {
      const { name, rank } = model.row(cause.task).lane;
      const place = rank === lane.rank ? name : `${name} of rank ${rank}`;
      const text = `${shorten(model.label(cause.task).name, 40)} on ${place} (${cause.reason})`;
      return link(text, () => select(cause.task));
    });
    if (causes.length > links.length) links.push(`and ${causes.length - links.length} more`);
    const submitted = model.submitted(task);
    const depth = submitted !== null && formatCount(model.depthOf(lane).at(submitted));
    entries.push(
      ["after", lines(links)],
      ["submitted", depth && `${moment(submitted)}, queue depth ${depth}`],
      ["span", label.span],
      ["bytes", label.bytes && formatBytes(label.bytes)],
      ["note", label.note],
    );
  }
  entries.push(["shapes", code(label.shapes)], ["source", code(label.source)]);

  const place = model.described.ranked ? `${lane.name}, rank ${lane.rank}` : lane.name;
  const onPath = model.critical.over(task, task + 1) ? " · on the critical path" : "";
  return [
    element("h3", swatch(label.category), shorten(label.name, select ? 2000 : 160)),
    element("div.muted", `${label.category} on ${place}${onPath}`),
    definitions(entries),
  ];
}

function describeMemory({ time, inUse, reserved }, moment) {
  const sample = firstAbove(time, moment) - 1;
  return [definitions([
    ["in use", formatBytes(inUse[sample] ?? 0)],
    ["reserved", formatBytes(reserved[sample] ?? 0)],
  ])];
}
