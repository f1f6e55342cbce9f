// Starts the page, and turns the mouse and the keyboard into changes of the view.

const CLICK_SLOP = 3;

class Page {
  constructor(model) {
    this.model = model;
    this.view = new View(model);
    this.canvas = byId("canvas");
    this.lanes = byId("lanes");
    this.painter = new Painter(this.canvas, this.view);
    this.frame = null;
    this.drag = null;

    this.listenToPointer();
    this.listenToControls();
    addEventListener("keydown", (event) => this.onKey(event));
    this.lanes.addEventListener("scroll", () => this.redraw());
    new ResizeObserver(() => this.redraw()).observe(this.lanes);
    this.showPath(this.view.showsPath);
    this.rearrange();
    this.draw();
  }

  redraw() {
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  draw() {
    const { view, canvas, lanes } = this;
    this.frame = null;
    view.scroll = lanes.scrollTop;
    const [width, height] = [lanes.clientWidth, Math.min(lanes.clientHeight, view.extent)];
    if (width !== view.width || height !== view.height || this.ratio !== devicePixelRatio) {
      [view.width, view.height, this.ratio] = [width, height, devicePixelRatio];
      [canvas.width, canvas.height] = [width * this.ratio, height * this.ratio].map(Math.round);
      Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    }
    if (width > GUTTER && height) this.painter.paint();
  }

  rearrange() {
    this.view.arrange();
    byId("extent").style.height = `${this.view.extent}px`;
    this.redraw();
  }

  select(task) {
    const { view, model } = this;
    view.selected = task;
    const jump = (cause) => this.goTo(cause);
    const parts = task === NONE ? overview(model.described) : describeTask(model, task, jump);
    byId("details").replaceChildren(...parts);
    this.redraw();
  }

  goTo(task) {
    const { view, lanes } = this;
    const row = this.model.row(task);
    row.lane.group.open = true;
    this.rearrange();
    view.reveal(task);
    const y = view.y(row);
    const hidden = y < AXIS_HEIGHT || y + row.lane.pitch > view.height;
    if (hidden) lanes.scrollTop = view.scroll + y - view.height / 2;
    this.select(task);
  }

  step(direction) {
    const { selected } = this.view;
    if (!this.model.count) return;
    const task = selected === NONE ? 0 : selected + direction;
    this.goTo(Math.max(0, Math.min(task, this.model.count - 1)));
  }

  search(query) {
    const matches = (this.view.matches = query ? this.model.search(query) : null);
    byId("matches").textContent = matches ? `${formatCount(matches.total)} found` : "";
    this.redraw();
  }

  nextMatch(backwards) {
    const { matches, selected } = this.view;
    if (!matches?.total) return;
    const task = backwards ? matches.previous(Math.max(selected, 0)) : matches.next(selected + 1);
    const place = formatCount(matches.over(0, task + 1));
    byId("matches").textContent = `${place} of ${formatCount(matches.total)}`;
    this.goTo(task);
  }

  showPath(shown) {
    const button = byId("critical");
    button.disabled = !this.model.path.length;
    this.view.showsPath = shown && !button.disabled;
    button.setAttribute("aria-pressed", this.view.showsPath);
  }

  switchTheme() {
    const root = document.documentElement.dataset;
    root.theme = root.theme === "dark" ? "light" : "dark";
    this.painter.readTheme();
  }

  listenToControls() {
    const onClick = (id, action) => byId(id).addEventListener("click", () => {
      action();
      this.redraw();
    });
    onClick("critical", () => this.showPath(!this.view.showsPath));
    onClick("fit", () => this.view.fit());
    onClick("theme", () => this.switchTheme());
    byId("search").addEventListener("input", (event) => this.search(event.target.value.trim()));
  }

  listenToPointer() {
    const { canvas, view } = this;
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      this.drag = { x: event.clientX, y: event.clientY, travelled: 0 };
    });
    canvas.addEventListener("pointermove", (event) => {
      if (this.drag) this.onDrag(event);
      else this.onHover(event);
      this.redraw();
    });
    canvas.addEventListener("pointerup", (event) => {
      if (this.drag?.travelled <= CLICK_SLOP) this.onClick(event);
      this.drag = null;
    });
    canvas.addEventListener("pointercancel", () => (this.drag = null));
    canvas.addEventListener("pointerleave", () => this.endHover());
    canvas.addEventListener("dblclick", () => {
      if (view.selected !== NONE) view.focus(view.selected);
      this.redraw();
    });
    canvas.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
  }

  onDrag({ clientX: x, clientY: y }) {
    const { drag } = this;
    this.view.pan(drag.x - x);
    this.lanes.scrollTop += drag.y - y;
    this.drag = { x, y, travelled: drag.travelled + Math.hypot(x - drag.x, y - drag.y) };
    this.endHover();
  }

  onClick({ offsetX, offsetY }) {
    const group = this.view.bandAt(offsetY)?.group;
    if (group) {
      group.open = !group.open;
      this.rearrange();
    } else {
      this.select(this.view.taskAt(offsetX, offsetY));
    }
  }

  onWheel(event) {
    if (event.offsetX < GUTTER) return; // Over the names, the wheel scrolls.
    event.preventDefault();
    const { view } = this;
    const [across, down] = [event.deltaX, event.deltaY].map((d) => (event.deltaMode ? d * 20 : d));
    if (event.shiftKey || Math.abs(across) > Math.abs(down)) view.pan(across || down);
    else view.zoom(Math.exp(down * (event.ctrlKey ? 0.008 : 0.002)), view.time(event.offsetX));
    this.endHover();
  }

  onHover({ offsetX, offsetY, clientX, clientY }) {
    const { view } = this;
    const band = view.bandAt(offsetY);
    view.hovered = view.taskAt(offsetX, offsetY);
    this.canvas.style.cursor = view.hovered !== NONE || band?.group ? "pointer" : "";
    let parts = [];
    if (offsetX < GUTTER) parts = band?.lane ? [band.lane.name] : [];
    else if (band?.curve) parts = describeMemory(band.curve, view.time(offsetX));
    else if (view.hovered !== NONE) parts = describeTask(this.model, view.hovered);

    const tooltip = byId("tooltip");
    tooltip.replaceChildren(...parts);
    tooltip.hidden = !parts.length;
    tooltip.style.left = "0"; // Where nothing squeezes it while it is measured.
    const { offsetWidth: width, offsetHeight: height } = tooltip;
    const below = clientY + 18 + height < innerHeight;
    tooltip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - width - 8))}px`;
    tooltip.style.top = `${below ? clientY + 18 : clientY - height - 10}px`;
  }

  endHover() {
    this.view.hovered = NONE;
    byId("tooltip").hidden = true;
    this.redraw();
  }

  onKey(event) {
    const { view } = this;
    const box = byId("search");
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const key = event.key.toLowerCase();
    if (event.target === box && !["enter", "escape"].includes(key)) return;
    if (event.target instanceof HTMLButtonElement && key === "enter") return;

    // Zooming keeps the selected task in its place, if it is in view.
    const anchor = this.model.start[view.selected];
    const about = anchor >= view.from && anchor <= view.to ? anchor : undefined;
    const clear = () => {
      this.search((box.value = ""));
      this.select(NONE);
      this.lanes.focus();
    };
    const bindings = [
      [["w", "+", "="], () => view.zoom(1 / 1.5, about)],
      [["s", "-"], () => view.zoom(1.5, about)],
      [["a", "arrowleft"], () => view.pan(-view.width / 8)],
      [["d", "arrowright"], () => view.pan(view.width / 8)],
      [["arrowup"], () => (this.lanes.scrollTop -= 48)],
      [["arrowdown"], () => (this.lanes.scrollTop += 48)],
      [["["], () => this.step(-1)],
      [["]"], () => this.step(1)],
      [["f"], () => (view.selected === NONE ? view.fit() : view.focus(view.selected))],
      [["0", "home"], () => view.fit()],
      [["c"], () => this.showPath(!view.showsPath)],
      [["t"], () => this.switchTheme()],
      [["/"], () => box.select()],
      [["enter"], () => this.nextMatch(event.shiftKey)],
      [["escape"], clear],
    ];
    const binding = bindings.find(([keys]) => keys.includes(key));
    if (!binding) return;
    event.preventDefault();
    binding[1]();
    this.endHover();
  }
}

let page = null;

async function start() {
  const dark = matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  const described = JSON.parse(byId("described").textContent);
  showFigures(described);
  showLegend(described);
  showStreams(described);
  showKernels(described, (name) => page?.search((byId("search").value = name)));
  byId("details").replaceChildren(...overview(described));

  const columns = await unpackColumns(described.columns, byId("columns").textContent);
  page = new Page(new Model(described, columns));
  document.body.dataset.ready = "true";
}

start().catch((error) => {
  byId("extent").replaceChildren(element("p.trouble", `This trace can't be drawn: ${error}`));
  throw error;
});
