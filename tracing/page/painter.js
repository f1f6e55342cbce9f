// Draws the view. The work in a frame depends on the pixels, not on the number of tasks.

const STATE_MARKS = { failed: "✕", running: "▶", queued: "○", skipped: "–", cancelled: "⊘" };
const MOST_ARROWS = 200;
const MOST_PATH_LINKS = 400;

class Painter {
  constructor(canvas, view) {
    this.canvas = canvas;
    this.context = canvas.getContext("2d", { alpha: false });
    this.view = view;
    this.model = view.model;
    this.readTheme();
  }

  readTheme() {
    const style = getComputedStyle(document.body);
    const known = new Map();
    this.family = style.fontFamily;
    this.colour = (name) => {
      if (!known.has(name)) known.set(name, style.getPropertyValue(`--${name}`));
      return known.get(name);
    };
  }

  paint() {
    const { context, view, canvas } = this;
    context.setTransform(canvas.width / view.width, 0, 0, canvas.height / view.height, 0, 0);
    context.textBaseline = "middle";
    context.font = `11px ${this.family}`;
    this.fill("paper", 0, 0, view.width, view.height);

    const first = firstAbove(view.bandEnds, view.scroll + AXIS_HEIGHT);
    const last = firstAbove(view.bandEnds, view.scroll + view.height);
    const bands = view.bands.slice(first, last + 1);
    const ticks = this.ticks();
    for (const { x } of ticks) this.fill("grid", x, 0, 1, view.height);
    for (const band of bands) {
      const top = band.top - view.scroll;
      if (band.lane) this.lane(band.lane);
      else if (band.curve) this.memory(band.curve, top);
    }
    this.fill("paper", 0, 0, GUTTER, view.height);
    for (const band of bands) this.caption(band, band.top - view.scroll);

    context.save();
    context.beginPath();
    context.rect(GUTTER, 0, view.width, view.height);
    context.clip();
    if (view.showsPath) this.pathLinks();
    this.outline(view.hovered, 1);
    this.outline(view.selected, 2);
    if (view.selected !== NONE) this.arrows(view.selected);
    context.restore();
    this.axis(ticks);
  }

  fill(colour, x, y, width, height, alpha = 1) {
    this.context.globalAlpha = alpha;
    this.context.fillStyle = this.colour(colour);
    this.context.fillRect(x, y, width, height);
    this.context.globalAlpha = 1;
  }

  /** Writes as much of the text as fits in the width, and returns the width taken. */
  text(colour, text, x, y, width = Infinity) {
    const { context } = this;
    let shown = shorten(text, Math.min(width / 3, 300));
    let taken = context.measureText(shown).width;
    while (taken > width) {
      const length = Math.floor((shown.length * width) / taken);
      if (length < 3) return 0;
      shown = shorten(shown, length);
      taken = context.measureText(shown).width;
    }
    context.fillStyle = this.colour(colour);
    context.fillText(shown, x, y);
    return taken;
  }

  /** A time's x, kept near the canvas, since huge coordinates are drawn wrongly. */
  x(time) {
    return Math.max(GUTTER - 4, Math.min(this.view.x(time), this.view.width + 4));
  }

  ticks() {
    const { view } = this;
    const least = Math.max(110 / view.scale, 1);
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
    const first = Math.ceil(view.from / step);
    return Array.from({ length: Math.floor(view.to / step) - first + 1 }, (_, index) => {
      const time = (first + index) * step;
      return { x: Math.round(view.x(time)), text: formatMoment(time, step, view.to) };
    });
  }

  axis(ticks) {
    const { view } = this;
    this.fill("paper", 0, 0, view.width, AXIS_HEIGHT);
    this.fill("line", 0, AXIS_HEIGHT - 1, view.width, 1);
    this.text("muted", `${formatDuration(view.to - view.from)} shown`, 16, 13);
    for (const { x, text } of ticks) {
      this.fill("line", x, 6, 1, AXIS_HEIGHT - 6);
      if (x + 60 < view.width) this.text("muted", text, x + 5, 13);
    }
  }

  caption({ group, lane, curve, height }, top) {
    const { context, view } = this;
    context.save();
    context.font = `12px ${this.family}`;
    if (group) {
      this.fill("panel", 0, top, view.width, height);
      this.text("muted", group.open ? "▾" : "▸", 14, top + 12);
      const title = this.model.described.ranked ? `Rank ${group.rank}` : group.device;
      context.font = `bold 12px ${this.family}`;
      const taken = this.text("ink", title, 28, top + 13);
      context.font = `12px ${this.family}`;
      if (title !== group.device) this.text("muted", group.device, 36 + taken, top + 13);
    } else if (lane) {
      const y = Math.max(lane.top - view.scroll + lane.sliceHeight / 2 + 1, AXIS_HEIGHT + 10);
      const colour = lane.kind === "other" ? "muted" : "ink";
      this.text(colour, lane.name, 28, Math.min(y, top + height - 10), GUTTER - 36);
    } else {
      this.text("muted", "memory", 28, top + 14);
      context.font = `11px ${this.family}`;
      this.text("muted", `peak ${formatBytes(curve.peak)}`, 28, top + 28);
    }
    this.fill(group ? "line" : "grid", 0, top + height - 1, view.width, 1);
    if (!group) this.fill("line", GUTTER - 1, top, 1, height);
    context.restore();
  }

  lane(lane) {
    if (lane.kind !== "other") this.depth(lane);
    for (const row of lane.rows) {
      const y = this.view.y(row);
      if (y + lane.pitch > 0 && y < this.view.height) this.row(row, y);
    }
  }

  /** The tasks queued behind the first, as a low silhouette above the lane. */
  depth(lane) {
    const { context, view } = this;
    const { deepest, at } = this.model.depthOf(lane);
    if (deepest < 2) return;
    const base = view.y(lane.rows[0]) - 1;
    context.beginPath();
    context.moveTo(GUTTER, base);
    const right = this.x(this.model.described.end);
    for (let x = GUTTER; x <= right; x += 2) {
      context.lineTo(x, base - (7 * Math.max(at(view.time(x)) - 1, 0)) / (deepest - 1));
    }
    context.lineTo(right, base);
    context.fillStyle = this.colour("line");
    context.fill();
  }

  row(row, y) {
    const { model, view } = this;
    const height = row.lane.sliceHeight;
    const [left, right] = [view.time(GUTTER), view.time(view.width)];
    const marks = [];
    let task = firstAbove(model.end, left, row.first, row.last);
    while (task < row.last) {
      const free = task > row.first ? model.end[task - 1] : left;
      const x = this.x(model.start[task]);
      if (x - this.x(free) >= 2) this.waitsBefore(task, row.lane, free, y + height / 2);
      if (model.start[task] > right) break;

      let next = task + 1;
      let width = this.x(model.end[task]) - x;
      if (width >= 1.5) {
        this.slice(task, x, y, width, height);
      } else {
        // All that end within this pixel are drawn as one, the stronger the busier.
        next = firstAbove(model.end, view.time(Math.floor(x) + 1), next, row.last);
        width = 1;
        const busy = Math.min(model.busy.over(task, next) * view.scale, 1);
        const alpha = (0.6 + 0.4 * busy) * this.emphasis(task, next);
        this.fill(model.label((task + next) >>> 1).category, Math.floor(x), y, 1, height, alpha);
      }
      if (view.showsPath && model.critical.over(task, next)) {
        const working = this.x(model.start[task] + model.columns.forPeers[task]);
        const from = width === 1 ? Math.floor(x) : working;
        this.fill("critical", from, y + height + 2, Math.max(x + width - from, 1), 2);
      }
      if (model.troubled.over(task, next)) marks.push([model.troubled.next(task), x + width]);
      task = next;
    }
    this.marks(marks, y + height / 2);
  }

  emphasis(first, last) {
    return !this.view.matches || this.view.matches.over(first, last) ? 1 : 0.18;
  }

  slice(task, x, y, width, height) {
    const { context, model } = this;
    const { name, category } = model.label(task);
    const colour = model.state(task) === "failed" ? "failed" : category;
    const alpha = this.emphasis(task, task + 1);
    const working = this.x(model.start[task] + model.columns.forPeers[task]);
    if (width < 6) {
      this.fill(colour, x, y, width > 3 ? width - 0.5 : width, height, alpha);
      return;
    }
    context.globalAlpha = alpha;
    context.fillStyle = this.colour(colour);
    context.beginPath();
    context.roundRect(x, y, width - 1, height, 3);
    context.fill();
    context.globalAlpha = 1;

    // The part of a collective that is spent waiting for peers is hollow.
    const hollow = Math.min(working - x, width - 1) - 2;
    if (hollow > 0) this.fill("paper", x + 1, y + 1, hollow, height - 2, 0.78);
    if (width > 24 && alpha === 1) {
      const onHollow = hollow > width / 2;
      const from = Math.max(onHollow ? x : working, GUTTER) + 4;
      const text = onHollow && hollow > 150 ? `${name} · waits for peers` : name;
      const room = x + width - from - 4;
      this.text(onHollow ? "ink" : "on-slice", text, from, y + height / 2 + 1, room);
    }
  }

  waitsBefore(task, lane, free, y) {
    const { context, model } = this;
    for (const { reason, start, end } of model.waits(task, lane)) {
      const [from, to] = [this.x(Math.max(start, free)), this.x(end)];
      if (start >= model.start[task] || to <= from) continue;
      const colour = `why-${reason}`;
      this.fill(colour, from, y - 1, to - from, 2, 0.7 * this.emphasis(task, task + 1));
      const text = formatReason(reason);
      const width = to - from > 40 ? context.measureText(text).width : Infinity;
      if (to - from > width + 20 && !this.view.matches) {
        const x = (from + to - width) / 2;
        this.fill("paper", x - 4, y - 6, width + 8, 12);
        this.text(["worker", "unknown"].includes(reason) ? "muted" : colour, text, x, y);
      }
    }
  }

  /** A badge at the end of each task that failed, is unfinished or was dropped. */
  marks(marks, y) {
    const { context, view } = this;
    let taken = -Infinity;
    context.textAlign = "center";
    for (const [task, end] of marks) {
      const state = this.model.state(task);
      const x = Math.min(end, view.width - 9);
      if (x - taken < (state === "failed" ? 4 : 14)) continue;
      taken = x;
      const dropped = state === "skipped" || state === "cancelled";
      context.fillStyle = this.colour(dropped ? "muted" : "trouble");
      context.strokeStyle = this.colour("paper");
      context.lineWidth = 1.5;
      context.beginPath();
      context.arc(x, y, 8, 0, 2 * Math.PI);
      context.fill();
      context.stroke();
      this.text("paper", STATE_MARKS[state], x, y + 0.5);
    }
    context.textAlign = "start";
  }

  memory({ time, inUse, reserved, top: highest }, top) {
    const { context, view } = this;
    const base = top + MEMORY_HEIGHT - 2;
    const area = (values, colour, alpha) => {
      context.beginPath();
      context.moveTo(GUTTER, base);
      let next = firstAbove(time, view.time(GUTTER));
      const right = Math.min(view.width, view.x(this.model.described.end));
      for (let x = GUTTER; x < right; x++) {
        let most = values[next - 1] ?? 0;
        for (const limit = view.time(x + 1); time[next] <= limit; next++) {
          most = Math.max(most, values[next]);
        }
        const y = base - (most / highest) * (MEMORY_HEIGHT - 8);
        context.lineTo(x, y);
        context.lineTo(x + 1, y);
      }
      context.lineTo(right, base);
      context.globalAlpha = alpha;
      context.fillStyle = this.colour(colour);
      context.fill();
      context.globalAlpha = 1;
    };
    area(reserved, "accent", 0.08);
    area(inUse, "accent", 0.3);
  }

  middle(task) {
    const row = this.model.row(task);
    return this.view.y(row) + row.lane.sliceHeight / 2;
  }

  outline(task, thickness) {
    if (task === NONE) return;
    const { context, model } = this;
    const row = model.row(task);
    const [x, end] = [this.x(model.start[task]), this.x(model.end[task])];
    context.strokeStyle = this.colour("ink");
    context.lineWidth = thickness;
    context.beginPath();
    const height = row.lane.sliceHeight;
    context.roundRect(x - 0.5, this.view.y(row) - 0.5, Math.max(end - x, 2), height + 1, 3);
    context.stroke();
  }

  /** Joins the critical path where it changes rows, unless that would be a thicket. */
  pathLinks() {
    const { context, model, view } = this;
    const first = Math.max(firstAbove(model.pathEnds, view.from), 1);
    const last = Math.min(firstAbove(model.pathEnds, view.to) + 1, model.path.length);
    if (last - first > MOST_PATH_LINKS) return;
    context.beginPath();
    for (let step = first; step < last; step++) {
      const [before, task] = [model.path[step - 1], model.path[step]];
      if (model.row(before) === model.row(task)) continue;
      const [fromY, toY] = [before, task].map((each) => this.middle(each) + 14);
      const working = model.start[task] + model.columns.forPeers[task];
      context.moveTo(this.x(model.end[before]), fromY);
      context.lineTo(this.x(model.end[before]), toY);
      context.lineTo(this.x(Math.max(working, model.end[before])), toY);
    }
    context.strokeStyle = this.colour("critical");
    context.lineWidth = 1;
    context.globalAlpha = 0.4;
    context.setLineDash([2, 3]);
    context.stroke();
    context.setLineDash([]);
    context.globalAlpha = 1;
  }

  arrows(task) {
    const { context, model } = this;
    context.strokeStyle = context.fillStyle = this.colour("ink");
    context.lineWidth = 1.5;
    for (const cause of model.causes(task).slice(0, MOST_ARROWS)) {
      // A collective waits for its peer to start. Anything else waits for an end.
      const forPeer = cause.reason === "peers";
      const left = forPeer ? model.start[cause.task] : model.end[cause.task];
      const [fromX, fromY] = [this.x(left), this.middle(cause.task)];
      const toX = this.x(forPeer ? left : model.start[task]);
      const direction = Math.sign(this.middle(task) - fromY) || 1;
      const toY = this.middle(task) - direction * 12;
      const neck = toY - direction * 6;
      context.beginPath();
      context.moveTo(fromX, fromY);
      context.bezierCurveTo(fromX, (fromY + neck) / 2, toX, (fromY + neck) / 2, toX, neck);
      context.stroke();
      context.beginPath();
      context.arc(fromX, fromY, 3, 0, 2 * Math.PI);
      context.moveTo(toX, toY);
      context.lineTo(toX - 4, neck - direction);
      context.lineTo(toX + 4, neck - direction);
      context.fill();
    }
  }
}
