import { brief, counted, duration, el, scaleOf, svg, whole } from "./dom.js";

const smoothedEpisodes = 20;

export const sum = (values) => values.reduce((a, b) => a + b, 0);
export const mean = (values) => sum(values) / values.length;

/** Draws SVG shapes whose coordinates go from 0 to 100, stretched to fit the figure. */
function chart(caption, xLabels, yLabels, shapes, footnote) {
  const axis = (name, labels) => el(`div.axis.${name}`, labels.map((label) => el("span", label)));
  const plot = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": caption[0] }, shapes);
  return el("figure", el("figcaption", caption), axis("y", yLabels), plot, axis("x", xLabels), footnote);
}

const nothing = (title, reason, footnote) => el("figure", el("figcaption", title), el("div.nothing", reason), footnote);
const notLoaded = "not loaded yet";

function place(value, low, high) {
  return +(high > low ? (100 * (value - low)) / (high - low) : 50).toFixed(2);
}

function line(name, points) {
  return svg("path", { class: name, d: `M${points.join("L")}h0` });
}

export function ratesChart(rates) {
  if (!rates || rates.length < 2) return nothing("Rows a second", rates ? "measuring" : notLoaded);
  const [first, last] = [rates[0].time, rates.at(-1).time];
  const top = Math.max(1, ...rates.map((rate) => Math.max(rate.appended, rate.sampled)));
  const series = (name, key) => line(name, rates.map((rate) => [place(rate.time, first, last), 100 - place(rate[key], 0, top)]));
  return chart(
    ["Rows a second", el("span.append", "appended"), el("span.sample", "sampled")],
    [`${duration(last - first)} ago`, "now"], ["0", brief(top)],
    [series("sample", "sampled"), series("append", "appended")],
  );
}

/** Draws bars whose heights are shares of a total, which may include values that have no bar. */
function histogramChart(caption, { edges, counts }, total, colour, unit) {
  const [top, width] = [Math.max(...counts), 100 / counts.length];
  const bars = counts.map((count, i) => {
    const height = count && Math.max(place(count, 0, top), 1);
    const tip = svg("title", {}, `${brief(edges[i])} to under ${brief(edges[i + 1])}: ${count} of ${counted(total, unit)}`);
    return svg("rect", { class: colour, x: (i + 0.08) * width, width: 0.84 * width, y: 100 - height, height }, tip);
  });
  const labels = counts.length % 2 ? [0, counts.length] : [0, counts.length / 2, counts.length];
  return chart(caption, labels.map((i) => brief(edges[i])), ["0", percent(top, total)], bars);
}

const percent = (part, total) => `${brief((100 * part) / total, part < total && part > 0.99 * total ? 4 : 2)}%`;

export function ageChart(histogram) {
  const title = "Age when sampled";
  if (!histogram?.counts.length) return nothing(title, histogram ? "nothing sampled yet" : notLoaded);
  return histogramChart([title, el("span.quiet", "rows")], histogram, sum(histogram.counts), "sample", "sample");
}

/** A log scale has no place for 0, so the share of those rows is given in words. */
export function priorityChart(histogram) {
  const title = "Priority";
  if (!histogram?.counts.length) return nothing(title, histogram ? "no rows to draw" : notLoaded);
  const total = sum(histogram.counts);
  const skipped = histogram.edges[0] === 0 ? 1 : 0;
  const zeros = skipped && histogram.counts[0];
  if (zeros === total) return nothing(title, "every priority looked at is 0");
  const caption = [title, el("span.quiet", "log scale"), zeros > 0 && el("span.warn", `${percent(zeros, total)} are 0`)];
  return histogramChart(caption, { edges: histogram.edges.slice(skipped), counts: histogram.counts.slice(skipped) }, total, "priority", "row");
}

/** Plots returns, or lengths for a table that has no reward. The mean in the caption is that of all the dots. */
export function episodesChart({ episodes, whole_episodes: seen, missed_episodes: missed }, rewarded) {
  const title = rewarded ? "Episode returns" : "Episode lengths";
  if (!episodes) return nothing(title, notLoaded, el("div.footnote"));
  const values = episodes.map((episode) => (rewarded ? episode.return : episode.length)).filter((value) => value !== null);
  const notFinite = episodes.length - values.length;
  const footnote = el("div.footnote",
    seen + missed > 0 && el(missed ? "span.warn" : "span", `${whole(missed)} of ${whole(seen + missed)} missed`),
    notFinite > 0 && el("span.bad", `${notFinite} not finite`));
  if (values.length === 0) return nothing(title, notFinite ? "no return is finite" : "no whole episode yet", footnote);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const text = scaleOf(low, high);
  const point = (value, i) => [place(i, 0, values.length - 1), 100 - place(value, low, high)];
  const smoothed = values.length > smoothedEpisodes;
  const means = values.map((_, i) => point(mean(values.slice(Math.max(i + 1 - smoothedEpisodes, 0), i + 1)), i));
  return chart(
    [title, el("span.good", `mean ${text(mean(values))}`)],
    [`last ${counted(values.length, "episode")}`, smoothed && `line: mean of ${smoothedEpisodes}`],
    low < high ? [text(low), text(high)] : ["", text(low), ""],
    [svg("path", { class: smoothed ? "good dots faint" : "good dots", d: values.map((value, i) => `M${point(value, i)}h0`).join("") }),
      smoothed && line("good", means.slice(smoothedEpisodes - 1))],
    footnote,
  );
}
