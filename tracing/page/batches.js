// Batches: the items in each, and the steps and spans that each one worked for.

class Batches {
  constructor(model) {
    this.model = model;
    this.exist = model.columns.itemBatch.length > 0;
  }

  /** A task's items, in the order in which they were added. Only a batch has any. */
  itemsOf(task) {
    const { columns, bands, described } = this.model;
    const [first, last] = [task - 1, task].map((each) => firstAbove(columns.itemBatch, each));
    return Array.from({ length: last - first }, (_, offset) => ({
      band: bands[columns.itemBand[first + offset]],
      state: described.states[columns.itemState[first + offset]],
      error: described.texts[columns.itemError[first + offset]],
      added: columns.itemAdded[first + offset],
      due: columns.itemDue[first + offset],
    }));
  }

  /**
   * A function from a task to the union of `bitsOf(band)` over the bands that it worked for as a
   * batch, or as a task that a batch's function submitted.
   */
  servedBits(bitsOf) {
    const { columns, bands, count } = this.model;
    if (!this.exist) return () => 0;
    const bits = new Int32Array(count);
    const { servedBatch, servedBand, launcher } = columns;
    servedBatch.forEach((batch, at) => (bits[batch] |= bitsOf(bands[servedBand[at]])));
    return (task) => bits[task] | (launcher[task] === NONE ? 0 : bits[launcher[task]]);
  }
}

/** A batch's items, with the failures first. Those of one step that ended alike share a line. */
function itemLines(model, task) {
  const alike = new Map();
  for (const { band, state, error } of model.batches.itemsOf(task)) {
    const key = `${band?.outermost} ${state} ${error}`;
    const step = model.bands[band?.outermost];
    if (!alike.has(key)) alike.set(key, { step, state, error, count: 0 });
    alike.get(key).count++;
  }
  const failuresFirst = (a, b) => (b.state === "failed") - (a.state === "failed");
  return lines([...alike.values()].sort(failuresFirst).map(({ step, state, error, count }) => {
    const remarks = [count > 1 && counted(count, "item"), state === "cancelled" && state];
    const remark = muted(remarks.map((text) => (text ? ` · ${text}` : "")).join(""));
    const caller = step ? link({ band: step.index }, fitted(step.name), remark) : "in no step";
    const failure = error && element("div.trouble.error", shorten(error, 1000));
    return element("div", caller, !step && remark, failure);
  }));
}
