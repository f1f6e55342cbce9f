// What is drawn across the rows: marks, outlines, arrows, stalls and the critical path's links.

const STATE_MARKS = { failed: "✕", running: "▶", queued: "○", skipped: "–", cancelled: "⊘" };
const MOST_ARROWS = 200;
const MOST_PATH_LINKS = 24;
const INFERRED_DASH = [3, 3];

const markColour = (state) => (state === "skipped" || state === "cancelled" ? "muted" : "trouble");

/**
 * Puts a round mark at the end of each of a row's tasks that failed, is unfinished or was dropped.
 * One whose place is taken moves aside by a place or two, and failures choose first.
 */
function placeMarks(brush, tasks, y) {
  const { model, view } = brush;
  const size = 2 * MARK_RADIUS + 1;
  const [left, right] = [view.gutter + MARK_RADIUS, view.width - MARK_RADIUS - 1];
  const taken = [];
  const isFree = (x) =>
    x >= left && x <= right && taken.every((other) => Math.abs(x - other) >= size);
  for (const task of tasks.sort((a, b) => model.failed.has(b) - model.failed.has(a))) {
    const wanted = Math.round(Math.max(left, Math.min(brush.x(model.end[task]), right)));
    const x = [0, 1, -1, 2, -2].map((places) => wanted + places * size).find(isFree);
    if (x === undefined) continue;
    taken.push(x);
    view.marks.push({ task, x, y });
  }
}

function paintMarks(brush) {
  const { context, model, view } = brush;
  context.textAlign = "center";
  for (const { task, x, y } of view.marks) {
    const state = model.state(task);
    context.fillStyle = brush.colour(markColour(state));
    context.strokeStyle = brush.colour(task === view.selected ? "ink" : "paper");
    context.lineWidth = 1.5;
    context.beginPath();
    context.arc(x, y, MARK_RADIUS, 0, 2 * Math.PI);
    context.fill();
    context.stroke();
    brush.text("paper", STATE_MARKS[state], x, y + 0.5);
  }
  context.textAlign = "start";
}

/** Tints a rank's rows for as long as its loop was blocked, since that held up all its requests. */
function paintStallShadows(brush) {
  const { model, view } = brush;
  view.groups.forEach(({ open, incidents, top }, index) => {
    const height = (view.groups[index + 1]?.top ?? view.extent) - top;
    for (const { first, last } of open ? incidents.flatMap((lane) => lane.rows) : []) {
      let stall = firstAbove(model.end, view.time(view.gutter), first, last);
      while (stall < last && view.x(model.start[stall]) < view.width) {
        const [from, to] = [brush.x(model.start[stall]), brush.x(model.end[stall])];
        brush.fill("stall", from, top - view.scroll, to - from, height, 0.14);
        stall = firstAbove(model.end, view.time(from + 1), stall + 1, last);
      }
    }
  });
}

function paintOutline(brush, task, thickness) {
  const { context, model, view } = brush;
  if (task === NONE || model.neverStarted(task)) return;
  const row = model.row(task);
  if (!row.lane.group.open) return;
  const [x, end] = [brush.x(model.start[task]), brush.x(model.end[task])];
  context.strokeStyle = brush.colour("ink");
  context.lineWidth = thickness;
  context.beginPath();
  context.roundRect(x - 0.5, view.y(row) - 0.5, Math.max(end - x, 2), row.height + 1, 3);
  context.stroke();
}

/** Joins the critical path where it changes lanes, unless that would be a thicket. */
function paintPathLinks(brush) {
  const { context, model, view } = brush;
  const first = Math.max(firstAbove(model.pathEnds, view.from), 1);
  const last = Math.min(firstAbove(model.pathEnds, view.to) + 1, model.path.length);
  if (model.crossings.over(first, Math.max(first, last)) > MOST_PATH_LINKS) return;
  const under = (task) => brush.middle(task) + model.row(task).height / 2 + 2;
  context.strokeStyle = brush.colour("critical");
  context.lineWidth = 1;
  context.globalAlpha = 0.45;
  for (let from = first; from < last && model.crossings.over(from, last); ) {
    const { place, task, inferred } = model.hop(model.crossings.next(from));
    const before = model.path[place - 1];
    const x = Math.round(brush.x(model.end[before])) - 0.5;
    context.setLineDash(inferred ? INFERRED_DASH : []);
    context.beginPath();
    context.moveTo(x, under(before));
    context.lineTo(x, under(task));
    context.lineTo(Math.max(brush.x(model.workStart(task)), x), under(task));
    context.stroke();
    from = place + 1;
  }
  context.setLineDash([]);
  context.globalAlpha = 1;
}

/** An arrow from a moment of one task to a moment of another. */
function paintArrow(brush, [source, leaves], [target, arrives], colour, dash = []) {
  const { context, model } = brush;
  const [fromX, fromY, toX] = [brush.x(leaves), brush.middle(source), brush.x(arrives)];
  const direction = Math.sign(brush.middle(target) - fromY) || 1;
  const toY = brush.middle(target) - direction * (model.row(target).height / 2 + 1);
  const neck = toY - direction * 6;
  context.strokeStyle = context.fillStyle = brush.colour(colour);
  context.lineWidth = 1.5;
  context.setLineDash(dash);
  context.beginPath();
  context.moveTo(fromX, fromY);
  context.bezierCurveTo(fromX, (fromY + neck) / 2, toX, (fromY + neck) / 2, toX, neck);
  context.stroke();
  context.setLineDash([]);
  context.beginPath();
  context.arc(fromX, fromY, 3, 0, 2 * Math.PI);
  context.moveTo(toX, toY);
  context.lineTo(toX - 4, neck - direction);
  context.lineTo(toX + 4, neck - direction);
  context.fill();
}

/** Arrows to a task, from the call that launched it and from the tasks that it follows. */
function paintArrows(brush, task) {
  const { start, end, columns } = brush.model;
  const call = columns.launcher[task];
  if (call !== NONE) paintArrow(brush, [call, start[call]], [task, start[task]], "accent");
  for (const cause of brush.model.causes(task).slice(0, MOST_ARROWS)) {
    // A collective waits for its peer to start. Anything else waits for an end.
    const forPeer = cause.reason === "peers";
    const leaves = forPeer ? start[cause.task] : end[cause.task];
    const dash = cause.inferred ? INFERRED_DASH : [];
    paintArrow(brush, [cause.task, leaves], [task, forPeer ? leaves : start[task]], "ink", dash);
  }
}
