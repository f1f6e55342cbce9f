// Sorts what is drawn under a heading for each device.

// The most height that a strip takes until it is unfolded, however many rows it has.
const PILE_LIMITS = { steps: 105, spans: 60, queue: 108, other: 56 };

/**
 * The devices by rank. Each lane and each set of bands gets its `group` and its `pile`. A rank's
 * first device also has its stalls and crashes, as `incidents`, and its bands.
 */
function groupByDevice(model) {
  const groups = new Map();
  const groupOf = ({ rank, device }) => {
    const key = `${rank} ${device}`;
    const empty = { incidents: [], bands: [], lanes: [], curves: [] };
    if (!groups.has(key)) groups.set(key, { rank, device, ...empty, open: true });
    return groups.get(key);
  };
  const firstOf = (rank) =>
    [...groups.values()].find((group) => group.rank === rank) ?? groupOf({ rank, device: "host" });
  const hasIncidents = (lane) => INCIDENTS.includes(model.label(lane.rows[0].first).category);

  for (const lane of model.lanes) {
    // The rows of another profiler's thread are the depths of its calls, and are read as a whole.
    const limit = lane.foreign ? Infinity : (PILE_LIMITS[lane.kind] ?? Infinity);
    lane.pile = new Pile(lane.rows, model.start, model.end, limit);
    if (!hasIncidents(lane)) (lane.group = groupOf(lane)).lanes.push(lane);
  }
  for (const curve of model.memory) groupOf(curve).curves.push(curve);
  for (const lane of model.lanes.filter(hasIncidents)) {
    (lane.group = firstOf(lane.rank)).incidents.push(lane);
    lane.name += / #\d+$/.exec(lane.device)?.[0] ?? ""; // A second loop is on "host #2".
  }
  for (const bands of model.described.bandPiles) {
    const limit = PILE_LIMITS[bands.name] ?? PILE_LIMITS.spans;
    bands.pile = new Pile(bands.rows, model.columns.bandStart, model.columns.bandEnd, limit);
    (bands.group = firstOf(bands.rank)).bands.push(bands);
  }
  if (model.isService) putUnusedLanesLast(model, groups.values());
  return [...groups.values()].sort((a, b) => a.rank - b.rank);
}

/** Streams that served no request, such as those that loaded a model, go below the others. */
function putUnusedLanesLast(model, groups) {
  const serves = model.batches.servedBits(() => 1);
  const served = new Tally(model.count, (task) =>
    model.label(task).isWork && (model.columns.band[task] !== NONE || serves(task) > 0));
  const isUsed = ({ rows }) => served.over(rows[0].first, rows.at(-1).last) > 0;
  for (const { lanes } of groups) lanes.sort((a, b) => isUsed(b) - isUsed(a));
}
