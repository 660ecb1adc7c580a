import { brief, counted, duration, el, svg } from "./dom.js";

const smoothedEpisodes = 20;

export const sum = (values) => values.reduce((a, b) => a + b, 0);
export const mean = (values) => sum(values) / values.length;

/** Draws SVG shapes whose coordinates go from 0 to 100, stretched to fit the figure. */
function chart(caption, xLabels, yLabels, shapes) {
  const axis = (name, labels) => el(`div.axis.${name}`, labels.map((label) => el("span", label)));
  const plot = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": caption[0] }, shapes);
  return el("figure", el("figcaption", caption), axis("y", yLabels), plot, axis("x", xLabels));
}

const nothing = (title, reason) => el("figure", el("figcaption", title), el("div.nothing", reason));

function place(value, low, high) {
  return +(high > low ? (100 * (value - low)) / (high - low) : 50).toFixed(2);
}

function line(name, points) {
  return svg("path", { class: name, d: `M${points.join("L")}h0` });
}

export function ratesChart(rates) {
  if (rates.length < 2) return nothing("Rows a second", "measuring");
  const [first, last] = [rates[0].time, rates.at(-1).time];
  const top = Math.max(1, ...rates.map((rate) => Math.max(rate.appended, rate.sampled)));
  const series = (name, key) => line(name, rates.map((rate) => [place(rate.time, first, last), 100 - place(rate[key], 0, top)]));
  return chart(
    ["Rows a second", el("span.append", "appended"), el("span.sample", "sampled")],
    [`${duration(last - first)} ago`, "now"], ["0", brief(top)],
    [series("sample", "sampled"), series("append", "appended")],
  );
}

export function histogramChart({ edges, counts }, { title, note, colour, unit, absent }) {
  const total = sum(counts);
  if (total === 0) return nothing(title, absent);
  const [top, width] = [Math.max(...counts), 100 / counts.length];
  const bars = counts.map((count, i) => {
    const height = count && Math.max(place(count, 0, top), 1);
    const tip = svg("title", {}, `${brief(edges[i])} to under ${brief(edges[i + 1])}: ${count} of ${counted(total, unit)}`);
    return svg("rect", { class: colour, x: (i + 0.08) * width, width: 0.84 * width, y: 100 - height, height }, tip);
  });
  const labels = counts.length % 2 ? [0, counts.length] : [0, counts.length / 2, counts.length];
  return chart([title, el("span.quiet", note)], labels.map((i) => brief(edges[i])), ["0", `${Math.round((100 * top) / total)}%`], bars);
}

/** Plots returns, or lengths for a table that has no reward. */
export function episodesChart(episodes, rewarded) {
  const title = rewarded ? "Episode returns" : "Episode lengths";
  const values = episodes.map((episode) => (rewarded ? episode.return : episode.length)).filter((value) => value !== null);
  const lost = episodes.length - values.length;
  if (values.length === 0) return nothing(title, lost ? "no return is finite" : "no whole episode yet");
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const point = (value, i) => [place(i, 0, values.length - 1), 100 - place(value, low, high)];
  const means = values.map((_, i) => mean(values.slice(Math.max(i + 1 - smoothedEpisodes, 0), i + 1)));
  const note = lost ? el("span.bad", `${lost} not finite`) : el("span.good", `mean ${brief(means.at(-1))}`);
  return chart([title, note], [`last ${counted(values.length, "episode")}`, "newest"], [brief(low), brief(high)], [
    svg("path", { class: "good dots", d: values.map((value, i) => `M${point(value, i)}h0`).join("") }),
    line("good", means.map(point)),
  ]);
}
