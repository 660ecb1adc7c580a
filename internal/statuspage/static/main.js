import { sum } from "./charts.js";
import { Refusal, forgetToken, get, hasToken, setToken } from "./client.js";
import { byId, bytes, counted, duration, show } from "./dom.js";
import { applyFilter, goToTarget } from "./finding.js";
import { showGraphs, showNotices, showSources, showVariables, showWaiters } from "./lists.js";
import { noteRestart } from "./restart.js";
import { showDetails, showTables } from "./tables.js";

const period = 2000;
const main = document.querySelector("main");
let paused = false;
let shownAt = null; // when the figures on the page were fetched
let wake = () => {};

function showLink(text, tone, trouble) {
  show(byId("link"), text);
  byId("link").className = `badge ${tone}`;
  byId("trouble").hidden = !trouble;
  show(byId("trouble"), trouble, trouble && shownAt && ` The figures below are from ${shownAt.toLocaleTimeString()}.`);
  document.title = trouble ? `(${text}) replayring` : "replayring";
}

function showExample() {
  const curl = hasToken() ? 'curl -H "Authorization: Bearer $REPLAYRING_TOKEN"' : "curl";
  show(byId("example"), [
    `url=${new URL("v1/tables/replay", location.href)}`,
    `${curl} -X PUT $url -d '{"capacity": 1000, "fields": {"reward": {"dtype": "float32"}}}'`,
    `${curl} $url/append -d '{"reward": [0.5, 1, 2]}'`,
    `${curl} -X POST "$url/sample?n=2"`,
  ].join("\n"));
}

/** Gets a list. One that the token may not see is empty. */
async function list(name) {
  try {
    return await get(name);
  } catch (error) {
    if (error.status === 403) return { total: 0, [name]: [] };
    throw error;
  }
}

/** While the page is paused, this only checks that the server is still the same one. */
async function refresh() {
  const { tables } = await get("tables");
  const server = await get("server");
  noteRestart(server, tables);
  const lists = !paused && await Promise.all(["waiters", "sources", "variables", "graphs"].map(list));
  showLink(...(paused ? ["paused", "warn"] : ["live", "good"]));
  if (lists && !paused) await showAll(server, tables, ...lists);
}

async function showAll(server, tables, waiters, { sources }, { variables }, { graphs }) {
  shownAt = new Date();
  main.hidden = false;
  const reserved = sum([...tables, ...variables].map((thing) => thing.bytes ?? 0));
  show(byId("summary"), `${location.host} · ${counted(tables.length, "table")} · ${bytes(reserved)} · up ${duration(server.uptime)}`);
  byId("empty").hidden = tables.length > 0;
  showExample();
  byId("metrics").hidden = hasToken(); // a plain link cannot send the token
  showNotices(waiters, sources);
  showWaiters(waiters);
  showSources(sources);
  showGraphs(graphs);
  showTables(tables);
  applyFilter();
  goToTarget();
  await Promise.all([showDetails(), showVariables(variables)]);
}

function showFailure(error) {
  if (error.status === 401) {
    showLink("locked", "warn");
    show(byId("refusal"), hasToken() && `Refused: ${error.message}.`);
    forgetToken();
    for (const id of ["summary", "notices"]) show(byId(id));
    [main.hidden, byId("filter").hidden, byId("login").hidden] = [true, true, false];
    byId("token").focus();
  } else if (error instanceof Refusal) {
    showLink("unavailable", "bad", `The server refuses: ${error.message}.`);
  } else {
    showLink("unreachable", "bad", `Cannot reach the server (${error.message}). Trying again.`);
  }
}

function setPaused(value) {
  paused = value;
  show(byId("pause"), paused ? "Resume" : "Pause");
}

function logIn(token) {
  setToken(token);
  byId("login").reset();
  byId("login").hidden = true;
  setPaused(false);
  wake();
}

/** Takes the token from a link that ends in #token=, and out of the address bar. A fragment is sent to no server. */
function followLink() {
  if (!location.hash.startsWith("#token=")) return;
  const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  history.replaceState(null, "", location.pathname);
  logIn(token);
}

followLink();
addEventListener("hashchange", followLink);

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  logIn(byId("token").value);
});

byId("pause").addEventListener("click", () => {
  setPaused(!paused);
  if (paused && byId("trouble").hidden && byId("login").hidden) showLink("paused", "warn");
  wake();
});

// Cards that come into view need not wait for the next refresh.
for (const [target, event] of [[window, "scrollend"], [byId("filter"), "input"]]) {
  target.addEventListener(event, () => paused || showDetails());
}

document.addEventListener("visibilitychange", () => wake());

for (;;) {
  if (!document.hidden && byId("login").hidden) await refresh().catch(showFailure);
  await new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, period);
  });
}
