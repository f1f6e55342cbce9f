// Places the rows of one strip, such as a queue's tasks or the requests that overlap.

// By tier: a slice's height, and the room above and below it for the queue and the critical path.
const ROW_SHAPES = {
  band: { above: 2, height: 16, below: 2 },
  annotation: { above: 2, height: 15, below: 0 },
  task: { above: 5, height: 18, below: 4 },
  overlap: { above: 0, height: 14, below: 4 },
  detail: { above: 0, height: 14, below: 1 },
  host: { above: 1, height: 16, below: 0 },
};
const LEAST_TEXT_HEIGHT = 11;
const SQUEEZED_PADDING = 5;
const TALL_SHARE = 0.7; // Of a squeezed pile's height, the most that goes to what is selected.

function fullHeight(rows) {
  const heightOf = ({ above, height, below }) => above + height + below;
  return rows.reduce((sum, row) => sum + heightOf(ROW_SHAPES[row.tier]), 0);
}

/** The next of 1, 2, 3, 4, 6, 8, 12 and so on, so that rows seldom change size during a pan. */
function roundedUp(count) {
  const unit = 2 ** Math.max(Math.floor(Math.log2(count)) - 1, 0);
  return Math.ceil(count / unit) * unit;
}

/**
 * Rows that would be higher than `limit` share that height, unless the pile is unfolded. A row is
 * the run `[first, last)` of the items that `starts` and `ends` time, and those don't overlap.
 *
 * Placing gives each row the `top` and `height` of its slices, and the `floor` where its room ends.
 */
class Pile {
  constructor(rows, starts, ends, limit) {
    Object.assign(this, { rows, starts, ends, limit });
    this.isCrowded = fullHeight(rows) > limit;
    this.open = false;
    this.top = 0;
  }

  get isSqueezed() {
    return this.isCrowded && !this.open;
  }

  get height() {
    return this.isSqueezed ? this.limit : fullHeight(this.rows);
  }

  placeInFull() {
    let top = this.top;
    for (const row of this.rows) {
      const { above, height, below } = ROW_SHAPES[row.tier];
      Object.assign(row, { top: top + above, height, floor: (top += above + height + below) });
    }
  }

  /** The rows in use between two times share the height. Those that stand out get the most. */
  squeeze(from, to, standsOut) {
    const { rows, starts, ends } = this;
    const isInView = (row) => {
      const item = firstAbove(ends, from - 1, row.first, row.last);
      return item < row.last && starts[item] <= to;
    };
    const used = rows.slice(0, roundedUp(rows.findLastIndex(isInView) + 1));
    const room = this.limit - SQUEEZED_PADDING - 1; // The last pixel is the line below the strip.
    const tall = new Set(used.filter((row) => standsOut(row) && isInView(row)));
    const [all, wanted] = [fullHeight(used), fullHeight([...tall])];
    const tallScale = Math.min(Math.max((room * TALL_SHARE) / wanted, room / all), 1);
    const scale = Math.min((room - wanted * tallScale) / (all - wanted || 1), 1);

    let top = this.top + SQUEEZED_PADDING;
    rows.forEach((row, level) => {
      const share = tall.has(row) ? tallScale : scale;
      const slot = level < used.length ? fullHeight([row]) * share : 0;
      // Edges on whole pixels are sharp, and leave a gap even between thin rows.
      const [upper, lower] = [Math.round(top), Math.round((top += slot))];
      const gap = slot < 2 ? 0 : slot < 16 ? 1 : 4;
      const most = ROW_SHAPES[row.tier].height;
      const height = slot && Math.max(Math.min(lower - upper - gap, most), 1);
      Object.assign(row, { top: upper + (gap >> 1), height, floor: Math.max(lower, upper + 1) });
    });
  }

  /** The rows at a height. Only those that are thinner than a pixel can be several. */
  rowsAt(y) {
    const shown = this.rows.filter((row) => row.height);
    const first = shown.findIndex((row) => row.floor > y);
    if (first === NONE) return y < shown.at(-1)?.floor + 3 ? shown.slice(-1) : [];
    return shown.filter((row) => row.floor === shown[first].floor);
  }
}
