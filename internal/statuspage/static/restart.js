import { byId, counted, short, show } from "./dom.js";

const mostNamed = 5;
let last = null; // the server and its tables, as they last answered

/** Says so if the server has restarted since the last call, and what that cost. */
export function noteRestart(server, tables) {
  const before = last;
  last = { server, tables };
  if (!before || before.server.started === server.started) return;
  const appended = new Map(tables.map((table) => [table.name, table.appended]));
  const lost = before.tables.filter((table) => table.size > 0 && !(server.durable && appended.get(table.name) >= table.appended));
  const names = lost.slice(0, mostNamed).map((table) => short(table.name)).join(", ");
  const list = lost.length > mostNamed ? `${names} and ${lost.length - mostNamed} more` : names;
  const what = server.durable ? `${counted(lost.length, "table")} came back with rows missing` :
    `It has no data directory, so that emptied ${counted(lost.length, "table")}`;
  show(byId("restarted"), `The server restarted at ${new Date(Date.now() - 1000 * server.uptime).toLocaleTimeString()}.`, lost.length > 0 && ` ${what}: ${list}.`);
  byId("restart").hidden = false;
}

byId("dismiss").addEventListener("click", () => (byId("restart").hidden = true));
