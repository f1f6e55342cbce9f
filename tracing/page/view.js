// What is shown and selected, and where it is on the canvas: the visible time, and the strips
// (headings, bands, lanes and memory curves) from top to bottom.

const MARGIN = 14;
const AXIS_HEIGHT = 26;
const HEADING_HEIGHT = 22;
const LEAST_LANE_HEIGHT = 20;
const MEMORY_HEIGHT = 28;
const NARROWEST_SPAN = 20;
const MARK_RADIUS = 7;

class View {
  constructor(model) {
    this.model = model;
    this.width = this.height = this.scroll = 0;
    this.selected = this.hovered = NONE;
    this.hoveredBand = null;
    this.band = null; // The selected step or span.
    this.bandTasks = null; // A tally of the tasks that it launched.
    this.culprits = {}; // By cause, what took most of its time.
    this.range = null; // The measured `[from, to]`. There is never both a band and a range.
    this.emphasised = null; // A tally of the tasks that stand out, while the others are faint.
    this.marks = []; // Where the last frame drew the round marks.
    this.groups = groupByDevice(model);
    this.crowded = this.groups
      .flatMap((group) => [...group.bands, ...group.lanes].map((each) => each.pile))
      .filter((pile) => pile.isCrowded);
    // The path through many requests that overlap explains none of them, so it starts out unmarked.
    this.showsPath = this.showsPathAtFirst = model.path.length > 0 && !model.isService;
    this.fit();
    this.arrange();
  }

  arrange() {
    this.strips = [];
    let top = AXIS_HEIGHT;
    const add = (strip, height) => {
      this.strips.push({ ...strip, top, height });
      top += height;
    };
    const addPile = (strip, pile, padding) => {
      pile.top = top + padding;
      pile.placeInFull();
      add({ ...strip, pile }, Math.max(pile.height + 3 * padding, LEAST_LANE_HEIGHT));
    };
    for (const group of this.groups) {
      group.top = top;
      add({ group }, HEADING_HEIGHT);
      if (!group.open) continue;
      for (const lane of group.incidents) addPile({ lane }, lane.pile, 1);
      for (const bands of group.bands) addPile({ bands }, bands.pile, 0);
      for (const lane of group.lanes) addPile({ lane }, lane.pile, 1);
      for (const curve of group.curves) add({ curve }, MEMORY_HEIGHT);
    }
    this.stripEnds = this.strips.map((strip) => strip.top + strip.height);
    this.extent = top;
    this.squeeze();
  }

  /** Fits crowded piles to the visible time and to the selection. No strip moves. */
  squeeze() {
    for (const pile of this.crowded) {
      if (pile.isSqueezed) pile.squeeze(this.from, this.to, (row) => this.holdsSelection(row));
    }
  }

  /** Whether a row has the selected task, or the selected band or something inside it. */
  holdsSelection(row) {
    const { model, selected, band, bandTasks } = this;
    if (row.lane) {
      return (selected >= row.first && selected < row.last) || bandTasks?.over(row.first, row.last);
    }
    if (!band) return false;
    for (let index = firstAbove(model.columns.bandEnd, band.start - 1, row.first, row.last); ; ) {
      const other = model.bands[index++];
      if (index > row.last || other.start > band.end) return false;
      if (isInside(other, band)) return true;
    }
  }

  /** The top and the bottom of the selected task, or of the selected band and its tasks. */
  selectionPlace() {
    const { model, selected, band, bandTasks } = this;
    // The rows of a squeezed pile move, so the whole pile stands for each.
    const placeOf = (row) => {
      const { pile } = row.lane ?? row.owner;
      return pile.isSqueezed ? [pile.top, pile.top + pile.height] : [row.top, row.top + row.height];
    };
    if (selected !== NONE) return placeOf(model.row(selected));
    if (!band) return null;
    const isOwn = (row) => row.lane.group.open && bandTasks.over(row.first, row.last);
    const bottoms = [band.row, ...model.rows.filter(isOwn)].map((row) => placeOf(row)[1]);
    const { top, incidents } = band.row.owner.group;
    const showsStalls = incidents.length > 0 && !band.row.owner.pile.open;
    const bottom = bottoms.reduce((a, b) => Math.max(a, b));
    return [showsStalls ? top + HEADING_HEIGHT : placeOf(band.row)[0], bottom];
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
    if (this.band) return bandScope(this.model, this.bandTasks);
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
    const room = (to - from) / 10;
    const isCalm = !model.unsuccessful.total && !model.stalls.length;
    if (isBrief && isCalm) this.show(from - room, to + room);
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
      this.show(...extentWithTasks(model, band, this.bandTasks));
    } else if (range) {
      this.show(...range);
    } else {
      this.fit();
    }
  }

  /** Brings the whole of a task into view at a size that can be seen, if it isn't so already. */
  reveal(task) {
    const [start, end] = [this.model.start[task], this.model.end[task]];
    const [middle, length] = [(start + end) / 2, end - start];
    const tooSmall = length > 0 && length * this.scale < 2;
    if (!tooSmall && start >= this.from && end <= this.to) return;
    const half = tooSmall ? length * 20 : Math.max((this.to - this.from) / 2, length * 0.6);
    this.show(middle - half, middle + half);
  }

  stripAt(y) {
    return y < AXIS_HEIGHT ? undefined : this.strips[firstAbove(this.stripEnds, y + this.scroll)];
  }

  /** The device whose heading is under a point, or the crowded pile whose name is. */
  foldAt(x, y) {
    const { group, pile } = this.stripAt(y) ?? {};
    return group ?? (x < this.gutter && pile?.isCrowded ? pile : null);
  }

  /** The step or span under a point. */
  bandAt(x, y) {
    const pile = this.stripAt(y)?.bands?.pile;
    if (!pile || x < this.gutter) return null;
    for (const { first, last } of pile.rowsAt(y + this.scroll)) {
      // One that is too brief to see is still drawn a pixel wide.
      const near = [x, x - 2].map((at) => firstAbove(pile.ends, this.time(at), first, last));
      const index = near.find((each) => each < last && this.x(pile.starts[each]) <= x + 2);
      if (index !== undefined) return this.model.bands[index];
    }
    return null;
  }

  /** The task whose mark is under a point, or that is there or nearly, or whose wait is there. */
  taskAt(x, y) {
    const lane = this.stripAt(y)?.lane;
    if (!lane || x < this.gutter) return NONE;
    const mark = this.marks.find((each) => Math.hypot(each.x - x, each.y - y) <= MARK_RADIUS + 1);
    if (mark) return mark.task;
    const found = lane.pile.rowsAt(y + this.scroll).map((row) => this.taskIn(row, x));
    return found.find((task) => task !== NONE) ?? NONE;
  }

  taskIn(row, x) {
    const { start, end } = this.model;
    const time = this.time(x);
    const next = firstAbove(end, time, row.first, row.last);
    const ahead = next < row.last ? (start[next] - time) * this.scale : Infinity;
    const behind = next > row.first ? (time - end[next - 1]) * this.scale : Infinity;
    if (Math.min(ahead, behind) <= 4) return ahead <= behind ? next : next - 1;
    return next < row.last && this.model.head(next) <= time ? next : NONE;
  }
}
