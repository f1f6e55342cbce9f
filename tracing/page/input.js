// Turns the mouse and the keyboard into the page's actions.

const CLICK_SLOP = 3;
const SCROLL_STEP = 48;

class Pointer {
  constructor(page) {
    const { canvas } = page;
    this.page = page;
    this.view = page.view;
    this.drag = null;
    canvas.addEventListener("pointerdown", (event) => this.onPress(event));
    canvas.addEventListener("pointermove", (event) => {
      if (this.drag) this.onDrag(event);
      else this.onHover(event);
      page.redraw();
    });
    canvas.addEventListener("pointerup", (event) => this.onRelease(event));
    canvas.addEventListener("pointercancel", () => this.onCancel());
    canvas.addEventListener("pointerleave", () => page.endHover());
    canvas.addEventListener("dblclick", () => {
      if (this.view.selected !== NONE) page.act(() => this.view.focus());
    });
    canvas.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
  }

  isOnAxis({ offsetX, offsetY }) {
    return offsetY < AXIS_HEIGHT && offsetX >= this.view.gutter;
  }

  /** The time under the pointer, kept within the trace. */
  timeAt({ offsetX }) {
    const { start, end } = this.page.model.described;
    return Math.round(Math.max(start, Math.min(this.view.time(offsetX), end)));
  }

  onPress(event) {
    if (event.button !== 0) return;
    this.page.canvas.setPointerCapture(event.pointerId);
    const anchor = this.isOnAxis(event) ? this.timeAt(event) : null;
    this.drag = { x: event.clientX, y: event.clientY, travelled: 0, anchor };
  }

  /** A drag that began on the axis measures a range, and any other pans. */
  onDrag(event) {
    const { drag, view, page } = this;
    const [across, down] = [drag.x - event.clientX, drag.y - event.clientY];
    [drag.x, drag.y] = [event.clientX, event.clientY];
    drag.travelled += Math.hypot(across, down);
    if (drag.anchor === null) {
      view.pan(across);
      page.lanes.scrollTop += down;
    } else {
      view.range = [drag.anchor, this.timeAt(event)].sort((a, b) => a - b);
    }
    page.endHover();
  }

  onRelease(event) {
    const { drag, view, page } = this;
    if (!drag) return;
    this.drag = null;
    page.act(() => {
      if (drag.travelled <= CLICK_SLOP) this.onClick(event);
      else if (drag.anchor !== null) page.measure(view.range);
    });
  }

  onCancel() {
    if (this.drag && this.drag.anchor !== null) this.page.act(() => this.page.measure(null));
    this.drag = null;
  }

  onClick({ offsetX: x, offsetY: y }) {
    const { view, page } = this;
    const [fold, band, task] = [view.foldAt(x, y), view.bandAt(x, y), view.taskAt(x, y)];
    if (fold) page.toggle(fold);
    else if (band) page.goToBand(band);
    else if (task === NONE) page.measure(null);
    else page.pick(task);
  }

  onWheel(event) {
    const { view, page } = this;
    if (event.offsetX < view.gutter) return; // Over the names, the wheel scrolls.
    event.preventDefault();
    const [across, down] = [event.deltaX, event.deltaY].map((d) => (event.deltaMode ? d * 20 : d));
    if (event.shiftKey || Math.abs(across) > Math.abs(down)) view.pan(across || down);
    else view.zoom(Math.exp(down * (event.ctrlKey ? 0.008 : 0.002)), view.time(event.offsetX));
    page.endHover();
    page.address.saveSoon();
  }

  onHover(event) {
    const { view, page } = this;
    const { offsetX: x, offsetY: y } = event;
    const [strip, band] = [view.stripAt(y), view.bandAt(x, y)];
    view.hovered = view.taskAt(x, y);
    view.hoveredBand = band;
    const isClickable = view.hovered !== NONE || band || view.foldAt(x, y);
    page.canvas.style.cursor = this.isOnAxis(event) ? "col-resize" : isClickable ? "pointer" : "";

    let parts = [];
    if (this.isOnAxis(event)) parts = ["Drag to measure"];
    else if (x < view.gutter) parts = strip?.lane ? [strip.lane.name] : [];
    else if (strip?.curve) parts = describeMemory(strip.curve, view.time(x));
    else if (band) parts = describeBand(page.model, band);
    else if (view.hovered !== NONE) parts = describeTask(page.model, view.hovered, false);
    showTooltip(parts, event);
  }
}

function showTooltip(parts, { clientX, clientY }) {
  const tooltip = byId("tooltip");
  fillWith("tooltip", parts);
  tooltip.hidden = !parts.length;
  tooltip.style.left = "0"; // Where nothing squeezes it while it is measured.
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const below = clientY + 18 + height < innerHeight;
  tooltip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - width - 8))}px`;
  tooltip.style.top = `${below ? clientY + 18 : Math.max(clientY - height - 10, 0)}px`;
}

/** Whether a key press is meant for the browser, or for the element that has the focus. */
function isForOthers(event) {
  const { key, target } = event;
  // Many keyboards type these with AltGr, which arrives as Ctrl and Alt, or with Option.
  const typedWithAlt = event.altKey && ["[", "]", "/"].includes(key);
  if (event.metaKey || ((event.ctrlKey || event.altKey) && !typedWithAlt)) return true;
  if (target === byId("search")) return key !== "Enter" && key !== "Escape";
  if (key === "Enter") return target.matches("a, button");
  return /^(Arrow|Home)/.test(key) && target.closest("footer") !== null;
}

function listenToKeys(page) {
  const { view, lanes } = page;
  // Zooming keeps the selected task in its place, if it is in view.
  const zoom = (factor) => {
    const anchor = page.model.start[view.selected];
    view.zoom(factor, anchor >= view.from && anchor <= view.to ? anchor : undefined);
  };
  const bindings = [
    [["w", "+", "="], () => zoom(1 / 1.5)],
    [["s", "-"], () => zoom(1.5)],
    [["a", "arrowleft"], () => view.pan(-view.width / 8)],
    [["d", "arrowright"], () => view.pan(view.width / 8)],
    [["arrowup"], () => (lanes.scrollTop -= SCROLL_STEP)],
    [["arrowdown"], () => (lanes.scrollTop += SCROLL_STEP)],
    [["["], () => page.step(-1)],
    [["]"], () => page.step(1)],
    [["p"], () => page.walkPath(-1)],
    [["n"], () => page.walkPath(1)],
    [["f"], () => view.focus()],
    [["0", "home"], () => view.fit()],
    [["c"], () => page.showPath(!view.showsPath)],
    [["t"], () => page.switchTheme()],
    [["/"], () => byId("search").select()],
    [["enter"], (event) => page.nextMatch(event.shiftKey ? -1 : 1)],
    [["escape"], () => page.clear()],
  ];
  addEventListener("keydown", (event) => {
    const [, action] = bindings.find(([keys]) => keys.includes(event.key.toLowerCase())) ?? [];
    if (!action || isForOthers(event)) return;
    event.preventDefault();
    page.act(() => action(event), { repeats: event.repeat });
  });
}

function listenToControls(page) {
  const onClick = (id, action) => byId(id).addEventListener("click", () => page.act(action));
  onClick("critical", () => page.showPath(!page.view.showsPath));
  onClick("fit", () => page.view.fit());
  onClick("theme", () => page.switchTheme());
  byId("search").addEventListener("input", ({ target }) => {
    page.act(() => page.search(target.value.trim()));
  });
  page.lanes.addEventListener("scroll", () => {
    page.redraw();
    page.address.saveSoon();
  });
  new ResizeObserver(() => page.redraw()).observe(page.lanes);
}
