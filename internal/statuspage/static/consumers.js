// What a table's card says of its axes, groups, dropped rows and consumers.
import { counted, duration, el, figure, grid, share, short, whole } from "./dom.js";

function groupFigures({ size, min, timeout, max_open: most, open, sealed, live, dropped, below, oldest_open: oldest }) {
  const rule = `${min < size ? `${whole(min)} to ` : ""}${counted(size, "row")} each`;
  const wait = open > 0 ? `the oldest for ${duration(oldest ?? 0)}` : rule;
  return [
    figure("Open groups", whole(open), timeout ? `${wait}; timeout ${timeout}` : wait),
    figure("Live groups", most ? `${whole(live)} of ${whole(most)}` : whole(live),
      `${whole(sealed)} sealed, ${whole(dropped)} dropped${below === undefined ? "" : `; none below version ${below}`}`),
  ];
}

export function flowFigures({ fields, ragged = {}, groups, dropped = {} }) {
  const reasons = Object.entries(dropped).filter(([, rows]) => rows > 0);
  return [
    ...Object.entries(ragged).map(([name, { used, capacity }]) =>
      figure(`Axis ${short(name)}`, share(used, capacity), `${whole(used)} of ${counted(capacity, fields[name]?.dtype === "string" ? "byte" : "step")}`)),
    ...(groups ? groupFigures(groups) : []),
    reasons.length > 0 && figure("Dropped rows", whole(reasons.reduce((total, [, rows]) => total + rows, 0)),
      reasons.map(([reason, rows]) => `${reason} ${whole(rows)}`).join(", ")),
  ];
}

function rules({ needs, passes, order, lease, hold, by }, { sequence }) {
  return [
    `${by === "row" && sequence ? "window" : by}s, ${order === "random" ? "at random" : order === "priority" ? "by priority" : `${order} first`}`,
    needs.length > 0 && `with ${needs.map(short).join(", ")}`,
    passes > 1 && `${whole(passes)} passes`,
    lease && `lease ${lease}`,
    !hold && "does not hold",
  ].filter(Boolean).join(" · ");
}

export function consumersGrid(table) {
  if (!table.consumers) return null;
  return grid(["Consumer", "Available", "Leased", "Finished", "Expired", "Waits for"], Object.entries(table.consumers).map(([name, consumer]) => [
    el("span.name", el("b", name), el("small.quiet", rules(consumer, table))),
    whole(consumer.available),
    whole(consumer.leased),
    whole(consumer.finished),
    el(consumer.expired > 0 ? "span.warn" : "span", whole(consumer.expired)),
    consumer.lacks ? el("span.prose", consumer.lacks) : el("span.quiet", consumer.available > 0 ? "nothing" : "new rows"),
  ]));
}
