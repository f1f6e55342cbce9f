// What is shown and selected, and where it is on the canvas: the visible time, and the strips
// (headings, bands, lanes and memory curves) from top to bottom.

const MARGIN = 14;
const AXIS_HEIGHT = 26;
const HEADING_HEIGHT = 22;
const BAND_HEIGHT = 20;
const MEMORY_HEIGHT = 28;
const NARROWEST_SPAN = 20;
const MARK_RADIUS = 7;

// By tier: a slice's height, and the room above and below it for the queue and the critical path.
const ROW_SHAPES = {
  annotation: { above: 2, height: 15, below: 0 },
  task: { above: 5, height: 18, below: 4 },
  overlap: { above: 0, height: 14, below: 4 },
  detail: { above: 0, height: 14, below: 1 },
  host: { above: 1, height: 16, below: 0 },
};

class View {
  constructor(model) {
    this.model = model;
    this.width = this.height = this.scroll = 0;
    this.selected = this.hovered = NONE;
    this.band = null; // The selected step or span.
    this.range = null; // The measured `[from, to]`. There is never both a band and a range.
    this.emphasised = null; // A tally of the tasks that stand out, while the others are faint.
    this.marks = []; // Where the last frame drew the round marks.
    this.showsPath = model.path.length > 0;
    this.groups = this.groupByDevice();
    this.arrange();
    this.fit();
  }

  groupByDevice() {
    const groups = new Map();
    const groupOf = ({ rank, device }) => {
      const key = `${rank} ${device}`;
      if (!groups.has(key)) {
        groups.set(key, { rank, device, bandRows: [], lanes: [], curves: [], open: true });
      }
      return groups.get(key);
    };
    for (const lane of this.model.lanes) (lane.group = groupOf(lane)).lanes.push(lane);
    for (const curve of this.model.memory) groupOf(curve).curves.push(curve);
    const ordered = [...groups.values()].sort((a, b) => a.rank - b.rank);
    for (const row of this.model.described.bandRows) {
      (row.group = ordered.find((group) => group.rank === row.rank)).bandRows.push(row);
    }
    return ordered;
  }

  arrange() {
    this.strips = [];
    let top = AXIS_HEIGHT;
    const add = (strip, height) => {
      this.strips.push({ ...strip, top, height });
      top += height;
    };
    for (const group of this.groups) {
      group.top = top;
      add({ group }, HEADING_HEIGHT);
      if (!group.open) continue;
      for (const bandRow of group.bandRows) add({ bandRow }, BAND_HEIGHT);
      for (const lane of group.lanes) {
        let bottom = top + 1;
        for (const row of lane.rows) {
          const { above, height, below } = ROW_SHAPES[row.tier];
          [row.top, row.height] = [bottom + above, height];
          bottom += above + height + below;
        }
        add({ lane }, Math.max(bottom + 2 - top, BAND_HEIGHT));
      }
      for (const curve of group.curves) add({ curve }, MEMORY_HEIGHT);
    }
    this.stripEnds = this.strips.map((strip) => strip.top + strip.height);
    this.extent = top;
  }

  /** The width of the column of names. */
  get gutter() {
    return this.width < 860 ? 132 : 168;
  }

  get scale() {
    return Math.max(this.width - this.gutter - 2 * MARGIN, 1) / (this.to - this.from);
  }

  /** What the panels sum, or null for the whole trace. */
  get scope() {
    if (this.band) return bandScope(this.model, this.band);
    return this.range && rangeScope(...this.range);
  }

  x(time) {
    return this.gutter + MARGIN + (time - this.from) * this.scale;
  }

  time(x) {
    return this.from + (x - this.gutter - MARGIN) / this.scale;
  }

  /** The top of a row's slices. Those of a folded device lie on its heading. */
  y(row) {
    const { group } = row.lane;
    return (group.open ? row.top : group.top + 2) - this.scroll;
  }

  show(from, to) {
    const { start, end } = this.model.described;
    const whole = Math.max(end - start, NARROWEST_SPAN);
    const span = Math.min(Math.max(to - from, NARROWEST_SPAN), whole);
    this.from = Math.max(start, Math.min((from + to - span) / 2, start + whole - span));
    this.to = this.from + span;
  }

  fit() {
    this.show(this.model.described.start, this.model.described.end);
  }

  /** The first view. If the devices worked in only a small part of the trace, it is that part. */
  open() {
    const { model } = this;
    const { start, end } = model.described;
    let [from, to] = [end, start];
    for (const { tier, first, last } of model.rows) {
      if (tier !== "task" && tier !== "overlap") continue;
      [from, to] = [Math.min(from, model.start[first]), Math.max(to, model.end[last - 1])];
    }
    const isBrief = from < to && to - from < (end - start) / 4;
    if (isBrief && !model.unsuccessful.total) this.show(from - (to - from) / 10, to + (to - from) / 10);
    else this.fit();
  }

  zoom(factor, about = (this.from + this.to) / 2) {
    factor = Math.max(factor, NARROWEST_SPAN / (this.to - this.from));
    this.show(about - (about - this.from) * factor, about + (this.to - about) * factor);
  }

  pan(pixels) {
    const shift = pixels / this.scale;
    this.show(this.from + shift, this.to + shift);
  }

  /** Fills the view with the selected task and its waits, or else with the band or the range. */
  focus() {
    const { model, selected, band, range } = this;
    if (selected !== NONE) {
      const [from, to] = [model.head(selected), model.end[selected]];
      const room = Math.max((to - from) * 0.6, 500);
      this.show(from - room, to + room);
    } else if (band) {
      this.show(band.drawnFrom, band.end);
    } else if (range) {
      this.show(...range);
    } else {
      this.fit();
    }
  }

  /** Brings a task into view at a size that can be seen, moving no more than that takes. */
  reveal(task) {
    const [start, end] = [this.model.start[task], this.model.end[task]];
    const middle = (start + end) / 2;
    let half = (this.to - this.from) / 2;
    const tooSmall = end > start && (end - start) * this.scale < 2;
    if (tooSmall) half = (end - start) * 20;
    if (tooSmall || end < this.from || start > this.to) this.show(middle - half, middle + half);
  }

  stripAt(y) {
    return y < AXIS_HEIGHT ? undefined : this.strips[firstAbove(this.stripEnds, y + this.scroll)];
  }

  /** The step or span under a point. */
  bandAt(x, y) {
    const row = this.stripAt(y)?.bandRow;
    if (!row || x < this.gutter) return null;
    const index = firstAbove(this.model.columns.bandEnd, this.time(x), row.first, row.last);
    const band = this.model.bands[index];
    return index < row.last && this.x(band.drawnFrom) <= x + 2 ? band : null;
  }

  /** The task whose mark is under a point, or that is there or nearly, or whose wait is there. */
  taskAt(x, y) {
    const lane = this.stripAt(y)?.lane;
    if (!lane || x < this.gutter) return NONE;
    const mark = this.marks.find((each) => Math.hypot(each.x - x, each.y - y) <= MARK_RADIUS + 1);
    if (mark) return mark.task;

    const row = lane.rows.findLast((each) => this.y(each) - 2 <= y) ?? lane.rows[0];
    const { start, end } = this.model;
    const time = this.time(x);
    const next = firstAbove(end, time, row.first, row.last);
    const ahead = next < row.last ? (start[next] - time) * this.scale : Infinity;
    const behind = next > row.first ? (time - end[next - 1]) * this.scale : Infinity;
    if (Math.min(ahead, behind) <= 4) return ahead <= behind ? next : next - 1;
    return next < row.last && this.model.head(next) <= time ? next : NONE;
  }
}
