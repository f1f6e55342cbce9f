// Starts the page, and holds the actions that keys, clicks and links share.

class Page {
  constructor(model) {
    this.model = model;
    this.view = new View(model);
    this.canvas = byId("canvas");
    this.lanes = byId("lanes");
    this.painter = new Painter(this.canvas, this.view);
    this.frame = null;
    this.query = "";
    this.matches = null;
    this.order = "time";
    this.bar = NONE; // The bar of a histogram whose steps are listed.
    this.grouping = "name";
    this.subject = "kernels";
    this.tab = "";

    showHeader(model);
    this.fillTabs();
    this.rearrange();
    this.draw();
    this.address = new Address(this);
    this.address.restore();
    this.draw();
    new Pointer(this);
    listenToKeys(this);
    listenToControls(this);
  }

  fillTabs() {
    const { model } = this;
    this.listSteps();
    fillWith("stalls", stallsTab(model));
    fillWith("streams", streamsTab(model));
    fillWith("kernels", kernelsTab(model, this.view, this.grouping));
  }

  /** Does what the user asked for, then shows the outcome and puts it in the address. */
  act(action, { repeats = false } = {}) {
    action();
    this.endHover();
    if (repeats) this.address.saveSoon();
    else this.address.save();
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
    view.squeeze();
    if (width > view.gutter && height) this.painter.paint();
  }

  endHover() {
    this.view.hovered = NONE;
    this.view.hoveredBand = null;
    byId("tooltip").hidden = true;
    this.redraw();
  }

  rearrange() {
    this.view.arrange();
    byId("extent").style.height = `${this.view.extent}px`;
  }

  /** Folds or unfolds a device or a crowded pile. */
  toggle(part) {
    part.open = !part.open;
    this.rearrange();
  }

  /** Opens the selection's device, and scrolls if the selection is then out of view. */
  scrollToSelection() {
    const { lanes, view, model } = this;
    const owner = view.selected === NONE ? view.band?.row.owner : model.row(view.selected).lane;
    if (!owner) return;
    if (!owner.group.open) this.toggle(owner.group);
    const [top, bottom] = view.selectionPlace();
    const height = lanes.clientHeight - AXIS_HEIGHT;
    const first = lanes.scrollTop + AXIS_HEIGHT;
    if (top >= first && bottom <= first + height) return;
    lanes.scrollTop = top - AXIS_HEIGHT - Math.max(height - (bottom - top), 0) / 2;
  }

  select(task) {
    const { view, model } = this;
    view.selected = task;
    if (task !== NONE) fillWith("details", describeTask(model, task, true));
    else if (view.scope) fillWith("details", describeScope(model, view));
    else fillWith("details", overview(model));
    byId("details").scrollTop = 0;
    fillWith("path", pathTab(model, task));
    this.markSelectedRow();
  }

  /** Selects a task that was clicked. Another profiler's span is a slice, and is fitted too. */
  pick(task) {
    const { model, view } = this;
    this.select(task);
    if (model.label(task).category === "annotation") view.show(model.start[task], model.end[task]);
  }

  goTo(task) {
    this.select(task);
    if (task === NONE) return;
    this.scrollToSelection();
    this.view.reveal(task);
  }

  /** Makes the panels sum a band or a range, or with neither the whole trace. */
  setScope(band, range) {
    const { view, model } = this;
    const changed = band || range || view.scope;
    Object.assign(view, { band, range, bandTasks: band && tasksOf(model, band) });
    view.culprits = band?.step ? findCulprits(model, band, view.bandTasks) : {};
    if (changed) fillWith("kernels", kernelsTab(model, view, this.grouping));
    if (changed && this.query.includes(IN_SELECTION)) this.listMatches();
    const isListed = byId("steps").querySelector(`[data-place="band ${band?.index}"]`);
    if (band?.step && !isListed) this.listSteps();
    this.emphasise();
    this.select(NONE);
  }

  measure(range) {
    this.setScope(null, range && range[0] < range[1] ? range : null);
    if (this.view.range) this.showTab("kernels");
  }

  goToBand(band) {
    this.setScope(band, null);
    this.scrollToSelection();
    this.view.focus();
  }

  /** Search results stand out, or else the band's work among the rest of its rank's. */
  emphasise() {
    const { view, model, matches } = this;
    const { band, bandTasks } = view;
    view.emphasised = matches?.tally ?? (band && emphasisOn(model, band, bandTasks));
  }

  step(direction) {
    const { selected } = this.view;
    if (!this.model.count) return;
    const task = selected === NONE ? 0 : selected + direction;
    this.goTo(Math.max(0, Math.min(task, this.model.count - 1)));
  }

  /** Goes one task along the critical path. From elsewhere, going back starts at its end. */
  walkPath(direction) {
    const { path, placeOnPath } = this.model;
    if (!path.length) return;
    const place = placeOnPath[this.view.selected] ?? NONE;
    const entry = direction < 0 ? path.length - 1 : 0;
    this.showPath(true);
    this.showTab("path");
    this.goTo(path[place === NONE ? entry : place + direction] ?? path[place]);
  }

  search(query) {
    if (byId("search").value.trim() !== query) byId("search").value = query;
    this.query = query;
    this.listMatches();
    this.emphasise();
    this.showTab(query ? "found" : this.tab);
  }

  listMatches() {
    const { model, view, query, order } = this;
    this.matches = query ? new Matches(model, model.search(query, view.scope), order) : null;
    const { matches } = this;
    byId("matches").textContent = matches ? `${formatCount(matches.length)} found` : "";
    fillWith("found", matches ? matchesTab(model, matches, order) : []);
    this.markSelectedRow();
  }

  nextMatch(direction) {
    const { matches } = this;
    if (!matches?.length) return;
    const { selected } = this.view;
    const task = matches.beside(matches.tally.has(selected) ? selected : NONE, direction);
    const place = formatCount(matches.placeOf(task) + 1);
    byId("matches").textContent = `${place} of ${formatCount(matches.length)}`;
    this.lanes.focus(); // The keys that follow are commands, and no part of the query.
    this.goTo(task);
  }

  orderBy(order) {
    if (order === this.order) return;
    this.order = order;
    this.listSteps();
    this.listMatches();
  }

  listSteps() {
    fillWith("steps", stepsTab(this.model, this.order, this.bar, this.view.band));
  }

  listBar(bar) {
    if (bar === this.bar) return;
    this.bar = stepsOfBar(this.model, bar).length ? bar : NONE;
    this.listSteps();
  }

  groupBy(grouping) {
    if (grouping === this.grouping) return;
    this.grouping = grouping;
    fillWith("kernels", kernelsTab(this.model, this.view, grouping));
  }

  compareBy(subject) {
    this.subject = subject;
    fillWith("changes", changesTab(this.model, subject));
  }

  /** Shows a tab, or the first that has anything in it if this one hasn't. */
  showTab(wanted) {
    const filled = Object.keys(TABS).filter((id) => byId(id).hasChildNodes());
    this.tab = filled.includes(wanted) ? wanted : filled[0];
    for (const id in TABS) byId(id).hidden = id !== this.tab;
    const options = Object.fromEntries(filled.map((id) => [id, TABS[id]]));
    fillWith("tabs", [choice("tab", options, this.tab)]);
    this.markSelectedRow();
  }

  markSelectedRow() {
    const { selected, band } = this.view;
    const places = [`task ${selected}`, `band ${band?.index}`];
    for (const row of document.querySelectorAll("tr[data-place]")) {
      const isSelected = row.classList.toggle("selected", places.includes(row.dataset.place));
      if (isSelected) scrollPanelTo(row);
    }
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

  clear() {
    this.search("");
    this.measure(null);
    this.lanes.focus();
  }
}

/** Unlike `scrollIntoView`, this never scrolls a notebook that holds the page. */
function scrollPanelTo(row) {
  const panel = row.closest("section");
  const [inner, outer] = [row, panel].map((node) => node.getBoundingClientRect());
  const isInView = inner.top >= outer.top + inner.height && inner.bottom <= outer.bottom;
  if (!isInView) panel.scrollTop += inner.top - outer.top - outer.height / 2;
}

let page = null;

async function start() {
  const dark = matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  const described = JSON.parse(byId("described").textContent);
  const columns = await unpackColumns(described.columns, byId("columns").textContent);
  page = new Page(new Model(described, columns));
  document.body.dataset.ready = "true";
}

start().catch((error) => {
  fillWith("extent", [element("p.trouble", `This trace can't be drawn: ${error}`)]);
  throw error;
});
