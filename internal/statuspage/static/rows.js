import { tensors } from "./client.js";
import { el, grid, spec } from "./dom.js";
import { drawFrames, layoutOf } from "./images.js";

const shownRows = 3;
const shownValues = 4;
const mostBytes = 2 << 20; // fetched for one table at each refresh

export const elements = ({ shape }) => (shape ?? []).reduce((a, b) => a * b, 1);
const widthOf = (field) => (elements(field) * (field.dtype.match(/\d+/)?.[0] ?? 8)) / 8;

export function valuesText(values, { dtype, shape }) {
  const text = (value) => {
    if (dtype === "bool") return String(Boolean(value));
    return String(dtype.includes("float") && !Number.isInteger(value) ? +value.toPrecision(shape?.length ? 3 : 5) : value);
  };
  const list = Array.from(values.subarray(0, shownValues), text).join(", ");
  return el("span.values", shape?.length ? `[${list}${values.length > shownValues ? ", …" : ""}]` : list);
}

function layoutIn(table, name, field) {
  const group = [table.frames ?? []].flat().find(({ fields }) => fields.includes(name));
  return layoutOf(field.shape ?? [], field.dtype !== "bool", group);
}

export const hasImages = (table) => Object.entries(table.fields).some(([name, field]) => layoutIn(table, name, field));

function cell(table, name, field, column, row) {
  if (!column) return el("span.quiet", "too large to show");
  const values = column.subarray(row * elements(field), (row + 1) * elements(field));
  const layout = layoutIn(table, name, field);
  return layout ? drawFrames(values, field.dtype, layout) : valuesText(values, field);
}

/** Shows the newest rows. A scan counts as no draw, and takes nothing from a queue. */
export async function recentRows(table) {
  const fields = Object.entries(table.fields);
  const fetched = [];
  let width = 0;
  for (const [name, field] of fields.toSorted((a, b) => widthOf(a[1]) - widthOf(b[1]))) {
    if (width + widthOf(field) > mostBytes) break;
    width += widthOf(field);
    fetched.push(name);
  }
  const n = Math.min(Math.floor(mostBytes / width), shownRows);
  const query = new URLSearchParams({ newest: n, fields: fetched.join() });
  const columns = await tensors("POST", `tables/${table.name}/scan?${query}`);
  if (columns.get("_id").length === 0) return el("p.nothing", "The table holds no rows.");

  const own = Object.entries({ _id: "int64", _stream: "int64", _priority: "float32" }).filter(([name]) => columns.has(name));
  const all = [...own.map(([name, dtype]) => [name, { dtype }]), ...fields];
  const rows = Array.from(columns.get("_id"), (_, row) => all.map(([name, field]) => cell(table, name, field, columns.get(name), row)));
  return grid(all.map(([name, field]) => [name, el("small", spec(field))]), rows.reverse());
}
