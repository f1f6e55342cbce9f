// Where things are on the canvas: the visible time, and the bands from top to bottom.

const GUTTER = 168;
const MARGIN = 14;
const AXIS_HEIGHT = 26;
const HEADING_HEIGHT = 24;
const MEMORY_HEIGHT = 40;
const NARROWEST_SPAN = 20;

class View {
  constructor(model) {
    this.model = model;
    this.width = this.height = this.scroll = 0;
    this.selected = this.hovered = NONE;
    this.matches = null;
    this.showsPath = model.path.length > 0;
    this.groups = this.groupByDevice();
    this.arrange();
    this.fit();
  }

  groupByDevice() {
    const groups = new Map();
    const groupOf = ({ rank, device }) => {
      const key = `${rank} ${device}`;
      if (!groups.has(key)) groups.set(key, { rank, device, lanes: [], curves: [], open: true });
      return groups.get(key);
    };
    for (const lane of this.model.lanes) (lane.group = groupOf(lane)).lanes.push(lane);
    for (const curve of this.model.memory) groupOf(curve).curves.push(curve);
    return [...groups.values()].sort((a, b) => a.rank - b.rank);
  }

  arrange() {
    this.bands = [];
    let top = AXIS_HEIGHT;
    const add = (band, height) => {
      this.bands.push({ ...band, top, height });
      top += height;
    };
    for (const group of this.groups) {
      add({ group }, HEADING_HEIGHT);
      for (const lane of group.lanes) {
        const isStream = lane.kind !== "other";
        [lane.sliceHeight, lane.pitch] = isStream ? [22, 27] : [16, 17];
        lane.top = group.open ? top + (isStream ? 10 : 4) : top - HEADING_HEIGHT;
        if (group.open) add({ lane }, lane.top - top + lane.rows.length * lane.pitch + 4);
      }
      if (group.open) for (const curve of group.curves) add({ curve }, MEMORY_HEIGHT);
    }
    this.bandEnds = this.bands.map((band) => band.top + band.height);
    this.extent = top;
  }

  get scale() {
    return Math.max(this.width - GUTTER - 2 * MARGIN, 1) / (this.to - this.from);
  }

  x(time) {
    return GUTTER + MARGIN + (time - this.from) * this.scale;
  }

  time(x) {
    return this.from + (x - GUTTER - MARGIN) / this.scale;
  }

  /** The top of a row's slices. Those of a folded device lie on its heading. */
  y({ lane, level }) {
    return lane.top + (lane.group.open ? level * lane.pitch : 0) - this.scroll;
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

  zoom(factor, about = (this.from + this.to) / 2) {
    factor = Math.max(factor, NARROWEST_SPAN / (this.to - this.from));
    this.show(about - (about - this.from) * factor, about + (this.to - about) * factor);
  }

  pan(pixels) {
    const shift = pixels / this.scale;
    this.show(this.from + shift, this.to + shift);
  }

  /** Fills the view with a task and its waits. */
  focus(task) {
    const [from, to] = [this.model.head(task), this.model.end[task]];
    const room = Math.max((to - from) * 0.6, 500);
    this.show(from - room, to + room);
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

  bandAt(y) {
    return y < AXIS_HEIGHT ? undefined : this.bands[firstAbove(this.bandEnds, y + this.scroll)];
  }

  /** The task under a point, or within a few pixels of it, or whose wait is there. */
  taskAt(x, y) {
    const lane = this.bandAt(y)?.lane;
    if (!lane || x < GUTTER) return NONE;
    const level = Math.floor((y + this.scroll - lane.top) / lane.pitch);
    const row = lane.rows[Math.max(0, Math.min(level, lane.rows.length - 1))];
    const { start, end } = this.model;
    const time = this.time(x);
    const next = firstAbove(end, time, row.first, row.last);
    const ahead = next < row.last ? (start[next] - time) * this.scale : Infinity;
    const behind = next > row.first ? (time - end[next - 1]) * this.scale : Infinity;
    if (Math.min(ahead, behind) <= 4) return ahead <= behind ? next : next - 1;
    return next < row.last && this.model.head(next) <= time ? next : NONE;
  }
}
