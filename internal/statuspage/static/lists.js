import { tensors } from "./client.js";
import { byId, bytes, counted, duration, el, grid, notice, short, show, spec, titled, whole } from "./dom.js";
import { elements, valuesText } from "./rows.js";

const mostListed = 50;
const smallVariable = 256; // elements; the values of larger ones are not fetched

function section(id, title, total, headings, rows) {
  byId(id).hidden = total === 0;
  const count = rows.length < total ? `${rows.length} of ${whole(total)}` : total;
  show(byId(id), el("div.heading", el("h2", title), el("span.badge", count)), grid(headings, rows));
}

export function showWaiters({ total, waiters }) {
  section("waiters", "Waiting", total, ["Who", "Request", "For", "Why"], waiters.slice(0, mostListed).map((waiter) => [
    el("span.name", waiter.client, waiter.writer && el("small.quiet", `writer ${waiter.writer}`)),
    titled(waiter.name, el("span.name", el("b", waiter.verb), ` ${short(waiter.name)}`)),
    duration(waiter.seconds),
    el("span.prose", waiter.reason.replace(`${waiter.kind} "${waiter.name}": `, "")),
  ]));
}

const tones = { running: "good", starting: "warn", paused: "warn", rejecting: "bad", retrying: "bad", failed: "bad" };

export function showSources(sources) {
  const headings = ["Source", "State", "Feeds", "Lag", "Rows", "Rejected", "Lost", "Last error"];
  section("sources", "Kafka sources", sources.length, headings, sources.map((source) => [
    el("span.name", source.name),
    el("span", el(`span.badge.${tones[source.state]}`, source.state), source.waiting && el("small.prose.quiet", source.waiting)),
    el("span.name", `${source.topic} → ${source.table ?? source.graph}`),
    el("span", whole(source.lag), el("small.quiet", `in ${counted(source.partitions.length, "partition")}`)),
    el("span", whole(source.rows), source.refused > 0 && el("small.warn", `${whole(source.refused)} refused by their groups`)),
    whole(source.rejected),
    whole(source.lost),
    source.last_error ? el("span.prose.error", source.last_error) : el("span.quiet", "none"),
  ]));
}

/** Points from the top of the page to what needs a look further down. */
export function showNotices({ total }, sources) {
  const troubled = sources.filter((source) => tones[source.state] === "bad").length;
  show(byId("notices"),
    troubled > 0 && notice("bad", "sources", `${counted(troubled, "source")} in trouble`),
    total > 0 && notice("warn", "waiters", `${whole(total)} waiting`));
}

async function variableRow(variable) {
  const small = elements(variable) <= smallVariable;
  const name = el("span.name", variable.name);
  if (variable.weights) {
    const { tensors: count, version } = variable.weights;
    return [name, counted(count, "tensor"), version < 0 ? "none yet" : whole(version), el("span.quiet", bytes(elements(variable)))];
  }
  try {
    const reply = await tensors("GET", `variables/${variable.name}?fields=_version${small ? ",value" : ""}`);
    const value = small ? valuesText(reply.get("value"), variable) : el("span.quiet", bytes(variable.bytes));
    return [name, spec(variable), whole(reply.get("_version")[0]), value];
  } catch (error) {
    return [name, spec(variable), "", el("span.error", error.message)];
  }
}

export async function showVariables(variables) {
  const rows = await Promise.all(variables.slice(0, mostListed).map(variableRow));
  section("variables", "Variables", variables.length, ["Name", "Type", "Version", "Value"], rows);
}

export function showGraphs(graphs) {
  const names = (object) => el("span.name", Object.keys(object ?? {}).join(", "));
  section("graphs", "Graphs", graphs.length, ["Name", "Nodes", "Inputs", "Outputs"], graphs.slice(0, mostListed).map((graph) =>
    [el("span.name", graph.name), graph.nodes?.length ?? 0, names(graph.inputs), names(graph.results)]));
}
