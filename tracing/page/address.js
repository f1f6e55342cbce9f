// Keeps the view and the selection in the address, after its `#`, so that it can be shared.
//
// Every link on the page is such an address with only some of the keys, and changes only those.
// Anyone can write an address, so a value that makes no sense is ignored.

const SETTLING_MILLISECONDS = 150;

/** The whole number in the text if it is below `count`, and otherwise NONE. */
function parseIndex(text, count) {
  return /^\d+$/.test(text) && Number(text) < count ? Number(text) : NONE;
}

/** Two times in rising order, from "100,250", or null. */
function parseStretch(text) {
  const times = /^(-?\d{1,19}),(-?\d{1,19})$/.exec(text)?.slice(1).map(Number);
  return times && times[0] < times[1] ? times : null;
}

const formatStretch = (from, to) => `${Math.round(from)},${Math.round(to)}`;
const oneOf = (options, text) => (Object.hasOwn(options, text) ? text : Object.keys(options)[0]);

/** A key that lists the numbers of the parts that are not as they first were: `open`, or not. */
const foldingKey = (partsOf, open) => ({
  read: ({ view }) => partsOf(view).flatMap((part, at) => (part.open === open ? [] : at)).join(),
  apply(page, text) {
    const listed = new Set(text.split(","));
    partsOf(page.view).forEach((part, at) => (part.open = open !== listed.has(String(at))));
    page.rearrange();
  },
});

// How each key is read from the page, and how it is applied. A key that reads as "" is left out.
// They are applied in this order, so that the view that was saved wins over the one that selecting
// a task would choose.
const ADDRESS_KEYS = {
  q: {
    read: (page) => page.query,
    apply: (page, text) => page.search(text),
  },
  order: {
    read: (page) => (page.order === "time" ? "" : page.order),
    apply: (page, text) => page.orderBy(oneOf(ORDERS, text)),
  },
  bar: {
    read: (page) => (page.bar === NONE ? "" : page.bar),
    apply: (page, text) => page.listBar(parseIndex(text, page.model.series.length * BARS)),
  },
  by: {
    read: (page) => (page.grouping === "name" ? "" : page.grouping),
    apply: (page, text) => page.groupBy(oneOf(GROUPINGS, text)),
  },
  changes: {
    read: (page) => (page.subject === "kernels" ? "" : page.subject),
    apply: (page, text) => page.compareBy(oneOf(SUBJECTS, text)),
  },
  folded: foldingKey((view) => view.groups, true),
  unfolded: foldingKey((view) => view.crowded, false),
  range: {
    read: ({ view }) => (view.range ? formatStretch(...view.range) : ""),
    apply: (page, text) => page.measure(parseStretch(text)),
  },
  band: {
    read: ({ view }) => view.band?.index ?? "",
    apply(page, text) {
      const band = page.model.bands[parseIndex(text, page.model.bands.length)];
      if (band) page.goToBand(band);
    },
  },
  task: {
    read: ({ view }) => (view.selected === NONE ? "" : view.selected),
    apply: (page, text) => page.goTo(parseIndex(text, page.model.count)),
  },
  path: {
    read: ({ view: { showsPath, showsPathAtFirst } }) =>
      showsPath === showsPathAtFirst ? "" : showsPath ? "on" : "off",
    apply: (page, text) =>
      page.showPath(page.view.showsPathAtFirst ? text !== "off" : text === "on"),
  },
  tab: {
    read: (page) => page.tab,
    apply: (page, text) => page.showTab(text),
  },
  view: {
    read: ({ view }) => formatStretch(view.from, view.to),
    apply({ view }, text) {
      const stretch = parseStretch(text);
      if (stretch) view.show(...stretch);
      else view.open();
    },
  },
  // The top and the bottom of what was in view. In a window of another height, the same top may
  // leave the selection out.
  scroll: {
    read: ({ lanes }) => formatStretch(lanes.scrollTop, lanes.scrollTop + lanes.clientHeight),
    apply(page, text) {
      const [top, bottom] = parseStretch(text) ?? [0, 0];
      page.lanes.scrollTop = top;
      if (bottom - top !== page.lanes.clientHeight) page.scrollToSelection();
    },
  },
};

class Address {
  constructor(page) {
    this.page = page;
    this.timer = null;
    addEventListener("popstate", () => this.restore());
    document.addEventListener("click", (event) => this.onClick(event));
  }

  /** Shows what the address says, starting from the page as it first opens. */
  restore() {
    clearTimeout(this.timer);
    this.apply(new URLSearchParams(Object.keys(ADDRESS_KEYS).map((key) => [key, ""])));
    this.apply(new URLSearchParams(location.hash.slice(1)));
  }

  apply(place) {
    for (const [key, { apply }] of Object.entries(ADDRESS_KEYS)) {
      if (place.has(key)) apply(this.page, place.get(key));
    }
    this.page.redraw();
  }

  /** Follows a link, so that Back undoes it. A modifier key leaves it to the browser. */
  onClick(event) {
    const anchor = event.target.closest("a");
    if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const panel = anchor.closest("section, nav");
    this.save();
    this.apply(new URLSearchParams(anchor.getAttribute("href").slice(1)));
    this.save("pushState");
    // A link that was replaced takes the focus with it, so that goes to its panel or its tab.
    if (!anchor.isConnected) (panel?.matches("nav") ? byId(this.page.tab) : panel)?.focus();
  }

  save(method = "replaceState") {
    clearTimeout(this.timer);
    const entries = Object.entries(ADDRESS_KEYS).map(([key, { read }]) => [key, read(this.page)]);
    const place = new URLSearchParams(entries.filter(([, value]) => value !== ""));
    const hash = `#${place}`.replaceAll("%2C", ",");
    try {
      if (hash !== location.hash) history[method](null, "", hash);
    } catch (error) {
      // A notebook's frame has no address, and Safari refuses frequent changes.
      if (error.name !== "SecurityError") throw error;
    }
  }

  /** Saves once the wheel or a held key has come to rest, since browsers limit the rate. */
  saveSoon() {
    clearTimeout(this.timer);
    this.timer = setTimeout(() => this.save(), SETTLING_MILLISECONDS);
  }
}
