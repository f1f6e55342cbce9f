// Draws the view. The work in a frame depends on the pixels, not on the number of tasks.

class Painter extends Brush {
  paint() {
    const { context, view, canvas } = this;
    context.setTransform(canvas.width / view.width, 0, 0, canvas.height / view.height, 0, 0);
    context.textBaseline = "middle";
    this.font("11px");
    this.fill("paper", 0, 0, view.width, view.height);
    view.marks = [];

    const first = firstAbove(view.stripEnds, view.scroll + AXIS_HEIGHT);
    const last = firstAbove(view.stripEnds, view.scroll + view.height);
    const strips = view.strips.slice(first, last + 1);
    const ticks = this.ticks();
    for (const { x } of ticks) this.fill("grid", x, 0, 1, view.height);
    paintStallShadows(this);
    for (const strip of strips) {
      const top = strip.top - view.scroll;
      if (strip.lane) this.lane(strip.lane);
      else if (strip.bands) for (const row of this.visible(strip.pile)) this.bands(row);
      else if (strip.curve) this.memory(strip.curve, top);
    }
    this.fill("paper", 0, 0, view.gutter, view.height);
    for (const strip of strips) this.caption(strip, strip.top - view.scroll);

    context.save();
    context.beginPath();
    context.rect(view.gutter, 0, view.width, view.height);
    context.clip();
    if (view.showsPath) paintPathLinks(this);
    if (this.model.isService) this.longestWaits();
    paintOutline(this, view.hovered, 1);
    paintOutline(this, view.selected, 2);
    paintMarks(this);
    if (view.selected !== NONE) paintArrows(this, view.selected);
    context.restore();
    this.axis(ticks);
    if (view.range) this.range(...view.range);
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
      const isUnderRange =
        view.range && x + 60 > view.x(view.range[0]) && x < view.x(view.range[1]);
      if (x + 60 < view.width && !isUnderRange) this.text("muted", text, x + 5, 13);
    }
  }

  /** The measured range: a tint over the lanes, and its length on the axis. */
  range(from, to) {
    const { context, view } = this;
    const [left, right] = [from, to].map((time) => Math.max(this.x(time), view.gutter));
    if (right === view.gutter || left > view.width) return;
    this.fill("accent", left, 0, right - left, view.height, 0.08);
    for (const x of [left, right]) this.fill("accent", Math.round(x), 0, 1, view.height, 0.7);
    const text = formatDuration(to - from);
    const width = context.measureText(text).width + 15;
    const x = Math.max(view.gutter, Math.min((left + right - width) / 2, view.width - width));
    this.fill("accent", left, 12, right - left, 1);
    this.box("accent", x, 4, width, 17);
    this.text("paper", text, x + 7, 13);
  }

  caption({ group, bands, lane, curve, pile, height }, top) {
    const { view } = this;
    const room = view.gutter - 34;
    this.font("12px");
    if (group) {
      this.fill("panel", 0, top, view.width, height);
      this.text("muted", group.open ? "▾" : "▸", 14, top + 11);
      const title = this.model.described.ranked ? `Rank ${group.rank}` : group.device;
      this.font("bold 12px");
      const taken = this.text("ink", title, 28, top + 12, view.width - 40);
      this.font("12px");
      if (title !== group.device) this.text("muted", group.device, 36 + taken, top + 12);
    } else {
      // The name of a tall strip stays in view while the strip does.
      const rows = !pile || pile.isCrowded ? [] : pile.rows;
      const row = rows.find((each) => each.tier === "task") ?? rows[0];
      const level = row ? row.top - view.scroll + row.height / 2 : top + MEMORY_HEIGHT / 2;
      const y = Math.min(Math.max(level + 1, AXIS_HEIGHT + 10), top + height - 9);
      if (pile?.isCrowded) this.text("muted", pile.open ? "▾" : "▸", 14, y - 1);
      if (lane) {
        const name = this.fits(lane.name, room) ? lane.name : briefLane(lane.name);
        this.text(lane.kind === "other" ? "muted" : "ink", name, 28, y, room);
      }
      this.font("11px");
      const name = curve ? `memory ≤ ${formatBytes(curve.peak)}` : bands?.name;
      if (name) this.text("muted", name, 28, y, room + 4);
      if (pile?.isCrowded && y + 24 < top + height) {
        this.text("muted", `up to ${formatCount(pile.rows.length)} at once`, 28, y + 16, room + 4);
      }
    }
    this.font("11px");
    const isRuled = !bands || pile.isCrowded;
    if (isRuled) this.fill(group ? "line" : "grid", 0, top + height - 1, view.width, 1);
    if (!group) this.fill("line", view.gutter - 1, top, 1, height);
  }

  /** A pile's rows that are on the canvas. */
  visible({ rows }) {
    const { scroll, height } = this.view;
    return rows.filter((row) => row.height && row.floor > scroll && row.top < scroll + height);
  }

  bands(row) {
    const { model, view } = this;
    const { pile } = row.owner;
    const [y, height] = [row.top - view.scroll, row.height];
    const middle = y + height / 2 + 1;
    const plain = height < LEAST_TEXT_HEIGHT ? "thin-band" : "band";
    let index = firstAbove(pile.ends, view.time(view.gutter), row.first, row.last);
    while (index < row.last) {
      const band = model.bands[index];
      const x = this.x(band.start);
      if (x > view.width) break;
      const width = Math.max(this.x(band.end) - x, 1);
      const isSelected = band === view.band;
      const isFaint = view.band && pile.isCrowded && !isInside(band, view.band);
      const isLit = isSelected || (band === view.hoveredBand && height < LEAST_TEXT_HEIGHT);
      const colour = isLit ? "accent" : band === model.outlier ? "outlier" : plain;
      this.box(colour, x, y, width, height, isFaint && !isLit ? 0.45 : 1);
      const from = Math.max(x, view.gutter) + 5;
      const room = x + width - from - 4;
      if (room > 8 && height >= LEAST_TEXT_HEIGHT && !isFaint) {
        // Where a step's name doesn't fit, its number says the most.
        const number = band.step && !this.fits(band.name, room) && /\d{1,9}$/.exec(band.name)?.[0];
        this.text(isSelected ? "paper" : "ink", number || band.name, from, middle, room);
      }
      // The others that end within this pixel are left out.
      index = firstAbove(pile.ends, view.time(x + 1), index + 1, row.last);
    }
  }

  lane(lane) {
    const { view } = this;
    const working = lane.rows.find((row) => row.tier === "task");
    if (working) this.depth(lane, view.y(working) - 1);
    for (const row of this.visible(lane.pile)) this.row(row, view.y(row));
  }

  /** The tasks queued behind the first, as a low silhouette above the lane. */
  depth(lane, base) {
    const { context, view } = this;
    const { deepest, at } = this.model.depthOf(lane);
    if (deepest < 2) return;
    context.beginPath();
    context.moveTo(view.gutter, base);
    const right = this.x(this.model.described.end);
    for (let x = view.gutter; x <= right; x += 2) {
      context.lineTo(x, base - (4 * Math.max(at(view.time(x)) - 1, 0)) / (deepest - 1));
    }
    context.lineTo(right, base);
    context.fillStyle = this.colour("line");
    context.fill();
  }

  row(row, y) {
    const { model, view } = this;
    const { height } = row;
    const [left, right] = [view.time(view.gutter), view.time(view.width)];
    const isThin = height < LEAST_TEXT_HEIGHT;
    const marked = [];
    let task = firstAbove(model.end, left, row.first, row.last);
    while (task < row.last) {
      const free = task > row.first ? model.end[task - 1] : left;
      const x = this.x(model.start[task]);
      const hasRoom = row.tier === "task" && !isThin && x - this.x(free) >= 2;
      if (hasRoom) this.waitsBefore(task, row.lane, free, y + height / 2);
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
      if (view.showsPath && !isThin && model.critical.over(task, next)) {
        const from = width === 1 ? Math.floor(x) : this.x(model.workStart(task));
        this.fill("critical", from, y + height + 1, Math.max(x + width - from, 1), 2, 0.85);
      }
      if (model.unsuccessful.over(task, next)) marked.push(...this.toMark(task, next));
      task = next;
    }
    if (marked.length) placeMarks(this, marked, y + height / 2);
  }

  /** Of the tasks in one pixel, the first failure, and the first other one that needs a mark. */
  toMark(first, last) {
    const { failed, unsuccessful } = this.model;
    const failure = failed.over(first, last) ? failed.next(first) : NONE;
    const other = unsuccessful.next(first) === failure ? failure + 1 : first;
    const found = [failure, unsuccessful.over(other, last) ? unsuccessful.next(other) : NONE];
    return found.filter((task) => task !== NONE);
  }

  emphasis(first, last) {
    const { emphasised, selected } = this.view;
    const hasSelected = selected >= first && selected < last;
    return !emphasised || hasSelected || emphasised.over(first, last) ? 1 : 0.2;
  }

  slice(task, x, y, width, height) {
    const { model, view } = this;
    const { name, brief, category, source, note } = model.label(task);
    const alpha = this.emphasis(task, task + 1);
    this.box(model.failed.has(task) ? "failed" : category, x, y, width, height, alpha);
    if (width < 6 || height < LEAST_TEXT_HEIGHT) return;

    // The part of a collective that is spent waiting for peers is hollow.
    const working = this.x(model.workStart(task));
    const hollow = Math.min(working - x, width - 1) - 2;
    if (hollow > 0) this.fill("paper", x + 1, y + 1, hollow, height - 2, 0.78);
    if (width > 24 && alpha === 1) {
      const onHollow = hollow > width / 2;
      const from = Math.max(onHollow ? x : working, view.gutter) + 4;
      const awaited = model.absentees(task) || "peers";
      let text = onHollow && hollow > 150 ? `${brief} · waits for ${awaited}` : brief;
      if (category === "stall") text = note || source.split("  ")[0] || name;
      const room = x + width - from - 4;
      this.text(onHollow ? "ink" : "on-slice", text, from, y + height / 2 + 1, room);
    }
  }

  waitsBefore(task, lane, free, y) {
    const { model } = this;
    const alpha = this.emphasis(task, task + 1);
    for (const { reason, start, end } of model.waits(task, lane)) {
      if (start >= model.start[task]) continue;
      const colour = `why-${reason}`;
      const ink = ["worker", "unknown", "host"].includes(reason) ? "muted" : colour;
      const text = alpha === 1 ? formatWait(reason) : "";
      this.wait(Math.max(start, free), end, y, { colour, alpha: 0.7 * alpha, text, ink });
    }
  }

  /** The selected request's longest waits for a batch and in a queue, over others' tasks. */
  longestWaits() {
    const { model, view } = this;
    for (const cause of ["batch", "queue"]) {
      const { task, from, to } = view.culprits[cause] ?? {};
      if (task === undefined || !model.row(task).lane.group.open) continue;
      const style = { colour: causeColour(cause), text: model.described.causes[cause], ink: "ink" };
      this.wait(from, to, this.middle(task), style);
    }
  }

  /** A thin line between two times, with the text on it if that fits. */
  wait(start, end, y, { colour, alpha, text, ink }) {
    const [from, to] = [this.x(start), this.x(end)];
    if (to <= from) return;
    this.fill(colour, from, y - 1, to - from, 2, alpha);
    const width = text && to - from > 40 ? this.context.measureText(text).width : Infinity;
    if (to - from <= width + 20) return;
    const x = (from + to - width) / 2;
    this.fill("paper", x - 4, y - 6, width + 8, 12);
    this.text(ink, text, x, y);
  }

  memory({ time, inUse, reserved, top: highest }, top) {
    const { context, view } = this;
    const base = top + MEMORY_HEIGHT - 2;
    const area = (values, colour, alpha) => {
      context.beginPath();
      context.moveTo(view.gutter, base);
      let next = firstAbove(time, view.time(view.gutter));
      const right = Math.min(view.width, view.x(this.model.described.end));
      for (let x = view.gutter; x < right; x++) {
        let most = values[next - 1] ?? 0;
        for (const limit = view.time(x + 1); time[next] <= limit; next++) {
          most = Math.max(most, values[next]);
        }
        const y = base - (most / highest) * (MEMORY_HEIGHT - 6);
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
}
