// The Steps tab: how the lengths of alike steps are spread, and a row for each step.

const BARS = 24;
const FEWEST_TO_SPREAD = 20;
const SERIES_SHOWN = 2;

/** A series' steps in bars by length. Each bar is a constant factor longer than the last. */
function histogramOf(model, series) {
  if (series.bars) return series.bars;
  const bands = series.steps.map((id) => model.bandOfStep.get(id));
  // A few that took next to no time would otherwise push all the rest into the last bars.
  const least = Math.max(bands[0].step.pace_us, series.median_us / 100, 0.001);
  const factor = Math.max(series.max_us / least, 1.01) ** (1 / BARS);
  series.bars = Array.from({ length: BARS }, () => []);
  for (const band of bands) {
    const bar = Math.floor(Math.log(band.step.pace_us / least) / Math.log(factor));
    series.bars[Math.max(0, Math.min(bar, BARS - 1))].push(band);
  }
  return series.bars;
}

/** The steps of the bar that has this number among those of all series, or none. */
function stepsOfBar(model, number) {
  const series = model.series[Math.floor(number / BARS)];
  return series ? histogramOf(model, series)[number % BARS] : [];
}

function describeBar(bands) {
  const ends = [bands[0], bands.at(-1)].map(({ step }) => formatMicroseconds(step.pace_us));
  return `${formatCount(bands.length)} took ${[...new Set(ends)].join(" to ")}`;
}

function histogram(model, series, chosen) {
  const bars = histogramOf(model, series);
  const most = Math.max(...bars.map((bands) => bands.length));
  const nodes = bars.map((bands, at) => {
    if (!bands.length) return element("span");
    const number = model.series.indexOf(series) * BARS + at;
    const node = link({ bar: number === chosen ? "" : number }, element("span"));
    node.firstChild.style.height = `${(100 * bands.length) / most}%`;
    node.title = describeBar(bands);
    node.setAttribute("aria-label", node.title);
    node.setAttribute("aria-current", number === chosen);
    return node;
  });
  const ends = [bars.flat()[0].step.pace_us, series.max_us].map(formatMicroseconds);
  const [least, longest] = ends.map((text) => element("small.muted", text));
  return element("div.spread", least, element("div.histogram", ...nodes), longest);
}

/** A series' figures, which are links to the steps that they are of, and its histogram. */
function describeSeries(model, series, chosen) {
  const bands = histogramOf(model, series).flat();
  const figure = (word) => {
    const time = series[`${word}_us`];
    const { index } = bands.find(({ step }) => step.pace_us === time);
    return element("span", muted(`${word} `), link({ band: index }, formatMicroseconds(time)));
  };
  const rank = model.described.summary.ranks.length > 1 && muted(` of rank ${series.rank}`);
  const count = element("b", `${formatCount(series.count)} × `);
  const name = element("div", count, shorten(series.name, 40), rank);
  const figures = element("span.choice", ...["median", "p99", "max"].map(figure));
  return element("div.series", element("div", name, figures), histogram(model, series, chosen));
}

/** The series that have many steps. All but the first few are made only when they are asked for. */
function seriesList(model, chosen) {
  const many = model.series.filter((series) => series.count >= FEWEST_TO_SPREAD);
  const ofChosen = model.series[Math.floor(chosen / BARS)];
  const isShown = (series, at) => at < SERIES_SHOWN || series === ofChosen;
  const describe = (series) => describeSeries(model, series, chosen);
  const rest = many.filter((series, at) => !isShown(series, at));
  const more = element("button", `${formatCount(rest.length)} more series`);
  more.addEventListener("click", () => more.replaceWith(...rest.map(describe)));
  return [...many.filter(isShown).map(describe), rest.length > 0 && more];
}

/** `bar` is the number of the histogram's bar whose steps are listed, or NONE for all steps. */
function stepsTab(model, order, bar, selected) {
  const { summary, causes } = model.described;
  const bands = [...(bar === NONE ? model.bandOfStep.values() : stepsOfBar(model, bar))];
  if (!bands.length) return [];
  const remark = bar === NONE
    ? muted("Work counts in the step that launched it.")
    : element("span", `${describeBar(bands)}. `, link({ bar: "" }, "Show all"));
  // By time, the ranks' parts in one step stand together.
  const turns = new Map(summary.ranks.flatMap(({ steps }) => steps.map((step, at) => [step, at])));
  const key = order === "duration" ? (step) => -step.pace_us : (step) => turns.get(step);
  bands.sort((a, b) => key(a.step) - key(b.step));

  const longest = bands.reduce((most, { step }) => Math.max(most, step.pace_us), 0);
  const name = (band) => {
    const node = link({ band: band.index }, fitted(band.name));
    node.classList.toggle("outlier", band === model.outlier);
    return node;
  };
  const time = (cause) => ({ step }) => formatMicroseconds(step.causes_us[cause] ?? 0);
  const waits = ({ step }) =>
    longestFirst(step.causes_us).filter(([cause]) => cause !== "work" && cause !== "communication");
  const mainWait = (band) => {
    const [cause, us] = waits(band)[0] ?? [];
    if (!cause) return null;
    const length = muted(formatMicroseconds(us));
    return element("span", swatch(causeColour(cause)), `${causes[cause]} `, length);
  };
  const columns = [
    ["step", "name.short", name],
    summary.ranks.length > 1 && ["rank", "number", ({ row }) => String(row.owner.rank)],
    ["took", "number", ({ step }) => formatPace(step)],
    ["work", "number", time("work")],
    "communication" in causes && ["exposed comm.", "number", time("communication")],
    ["waits", "number", (band) => formatMicroseconds(sumOf(waits(band), 1))],
    ["", "chart.wide", ({ step }) => causeBar(model, step, longest)],
    ["longest wait", "left.optional", mainWait],
  ];
  return [
    ...seriesList(model, bar),
    lead(remark, choice("order", ORDERS, order)),
    table(columns, bands, {
      placeOf: (band) => `band ${band.index}`,
      wanted: bands.indexOf(selected),
    }),
  ];
}
