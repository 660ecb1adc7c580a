import { ageChart, episodesChart, mean, priorityChart, ratesChart } from "./charts.js";
import { get } from "./client.js";
import { consumersGrid, flowFigures } from "./consumers.js";
import { brief, byId, bytes, counted, el, figure, link, notice, share, show, whole } from "./dom.js";
import { hasImages, recentRows } from "./rows.js";

const currentRates = 5; // how many of the latest are averaged

/** A card takes its full height before its details arrive, so that they move nothing. */
class Card {
  heading = el("div.heading");
  fill = el("div");
  figures = el("dl.figures");
  consumers = el("div.consumers.list");
  failure = el("div.error");
  charts = el("div.charts");
  rows = el("div.rows", el("div.nothing", "not loaded yet"));
  details = Object.assign(el("details", el("summary", "Newest rows"), this.rows), { open: true });
  root = el("section.card", this.heading, el("div.fill", this.fill), this.figures, this.consumers,
    el("div.plots", this.charts, this.failure), this.details);
  rates = [];
  isStale = true; // whether its details are older than the last refresh

  constructor(table) {
    this.root.id = `table-${table.name}`;
    this.root.dataset.name = table.name;
    this.rows.classList.toggle("images", hasImages(table));
    show(this.charts, charts(table, {}));
  }

  describe(table) {
    this.table = table;
    this.fill.style.width = `${(100 * table.size) / table.capacity}%`;
    show(this.heading, el("h2", link(this.root.id, table.name)), badges(table));
    show(this.figures, figures(table, this.rates.slice(-currentRates)));
    show(this.consumers, consumersGrid(table));
  }

  get isNearScreen() {
    const box = this.root.getBoundingClientRect();
    return !this.root.hidden && box.bottom > -innerHeight && box.top < 2 * innerHeight;
  }

  /** Fetches what the list of tables lacks. */
  async detail() {
    this.isStale = false;
    try {
      const statistics = await get(`tables/${this.table.name}/statistics`);
      if (statistics.epoch !== this.table.epoch) return; // the next refresh replaces the card
      this.rates = statistics.rates;
      this.describe(this.table);
      show(this.charts, charts(this.table, statistics));
      if (this.details.open) show(this.rows, await recentRows(this.table));
      show(this.failure);
    } catch (error) {
      show(this.failure, `${error.status === 403 ? "Not shown" : "Not up to date"}: ${error.message}`);
    }
  }
}

function badges({ sampler, evict, episodes, sequence, frames, fields, size, ready, min_size: minSize, waiting, evicted_early: early }) {
  const lacking = !sequence && Object.values(fields).some((field) => field.late) ? size - ready : 0;
  const kinds = [
    { uniform: "uniform", prioritized: `prioritized, α ${sampler.alpha}`, fifo: "queue" }[sampler.kind],
    { random: "evicts at random", reservoir: "reservoir", lowest: "evicts lowest priority" }[evict],
    episodes && "episodes",
    sequence && `sequences of ${sequence.length}`,
    frames && "shared frames",
  ];
  return [
    ...kinds.map((text) => text && el("span.badge", text)),
    minSize > 1 && ready < minSize && el("span.badge.warn", `filling: ${whole(ready)} of ${whole(minSize)} ready`),
    lacking > 0 && el("span.badge", `${counted(lacking, "row")} awaiting late fields`),
    early > 0 && el("span.badge.warn", `${counted(early, "row")} evicted early`),
    waiting > 0 && notice("warn", "waiters", `${whole(waiting)} waiting`),
  ];
}

function figures(table, rates) {
  const [appended, sampled] = ["appended", "sampled"].map((key) => mean(rates.map((rate) => rate[key])));
  const perSecond = (rate) => (rates.length ? `${brief(rate)}/s` : "–");
  const ratio = (draws, rows) => (rows > 0 ? brief(draws / rows) : "–");
  const limit = table.rate_limit;
  return [
    figure("Fill", share(table.size, table.capacity), `${whole(table.size)} of ${counted(table.capacity, "row")}`),
    table.disk_bytes
      ? figure("Disk", bytes(table.disk_bytes), `and ${bytes(table.bytes)} of memory`)
      : figure("Memory", bytes(table.bytes), `on ${table.device}`),
    figure("Appended", perSecond(appended), `${whole(table.appended)} in all`),
    figure("Sampled", perSecond(sampled), `${whole(table.sampled)} in all`),
    figure("Replay ratio", ratio(sampled, appended), `${ratio(table.sampled, table.appended)} in all`),
    limit && figure("Rate limit", brief(limit.samples_per_insert), `balance ${brief(table.balance)} of ±${brief(limit.tolerance)}`),
    ...flowFigures(table),
  ];
}

/** The definition decides which charts there are. Each is blank while its statistics are absent. */
function charts({ sampler, evict, episodes }, statistics) {
  return [
    ratesChart(statistics.rates),
    ageChart(statistics.age),
    (sampler.kind === "prioritized" || evict === "lowest") && priorityChart(statistics.priority),
    (episodes?.terminated || episodes?.truncated) && episodesChart(statistics, episodes.reward !== ""),
  ];
}

let cards = new Map();

/** A table that is made again, or altered, gets a new card. */
const keyOf = (table) => `${table.epoch} ${table.altered}`;

export function showTables(tables) {
  const parent = byId("tables");
  const old = cards;
  cards = new Map(tables.map((table) => [keyOf(table), old.get(keyOf(table)) ?? new Card(table)]));
  for (const [key, card] of old) if (!cards.has(key)) card.root.remove();
  tables.forEach((table, i) => {
    const card = cards.get(keyOf(table));
    card.isStale = true;
    card.describe(table);
    if (parent.children[i] !== card.root) parent.insertBefore(card.root, parent.children[i] ?? null);
  });
}

/** Fetches details for the cards that are on the screen or near it, unless they have them since the last refresh. */
export async function showDetails() {
  await Promise.all([...cards.values()].filter((card) => card.isStale && card.isNearScreen).map((card) => card.detail()));
}
