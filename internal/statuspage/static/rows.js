import { tensors } from "./client.js";
import { counted, el, grid, spec } from "./dom.js";
import { drawFrames, layoutOf } from "./images.js";
import { stringText } from "./strings.js";

const shownRows = 3;
const shownValues = 4;
const mostBytes = 2 << 20; // fetched for one table at each refresh

export const elements = ({ shape }) => (shape ?? []).reduce((a, b) => a * b, 1);
const widthOf = (field) => (elements(field) * (field.dtype.match(/\d+/)?.[0] ?? 8)) / 8; // of a row, or of a step
const axisOf = (name, field) => (field.dtype === "string" ? name : field.ragged);

export function valuesText(values, { dtype, shape }) {
  const text = (value) => {
    if (dtype === "bool") return String(Boolean(value));
    return String(dtype.includes("float") && !Number.isInteger(value) ? +value.toPrecision(shape?.length ? 3 : 5) : value);
  };
  const list = Array.from(values.subarray(0, shownValues), text).join(", ");
  return el("span.values", shape?.length ? `[${list}${values.length > shownValues ? ", …" : ""}]` : list);
}

function layoutIn(table, name, field) {
  if (axisOf(name, field)) return null;
  const group = [table.frames ?? []].flat().find(({ fields }) => fields.includes(name));
  return layoutOf(field.shape ?? [], field.dtype !== "bool", group);
}

export const hasImages = (table) => Object.entries(table.fields).some(([name, field]) => layoutIn(table, name, field));

function raggedCell(field, column, lengths, row) {
  const [before, length] = [Number(lengths.subarray(0, row).reduce((a, b) => a + b, 0n)), Number(lengths[row])];
  const size = counted(length, field.dtype === "string" ? "byte" : "step");
  if (!column) return el("span.quiet", `${size}, too large to show`);
  const values = column.subarray(before * elements(field), (before + length) * elements(field));
  if (field.dtype === "string") return stringText(values);
  return el("span", valuesText(values, { dtype: field.dtype, shape: [length] }), el("span.quiet", ` ${size}`));
}

function cell(table, name, field, columns, row) {
  const [column, axis] = [columns.get(name), axisOf(name, field)];
  if (columns.get(`_has.${name}`)?.[row] === 0) return el("span.warn", "lacking");
  if (axis) return raggedCell(field, column, columns.get(`_length.${axis}`), row);
  if (!column) return el("span.quiet", "too large to show");
  const values = column.subarray(row * elements(field), (row + 1) * elements(field));
  const layout = layoutIn(table, name, field);
  return layout ? drawFrames(values, field.dtype, layout) : valuesText(values, field);
}

/** Fetches as much of the newest rows as fits in mostBytes. Where rows differ in size, it first asks for their lengths. */
async function fetchNewest(table) {
  const scan = (query) => tensors("POST", `tables/${table.name}/scan?${new URLSearchParams(query)}`);
  const fields = Object.entries(table.fields);
  const lengths = Object.keys(table.ragged ?? {}).map((axis) => `_length.${axis}`);
  const ahead = lengths.length > 0 && await scan({ newest: shownRows, fields: lengths.join() });
  const steps = (axis) => (axis ? Math.max(0, ...Array.from(ahead.get(`_length.${axis}`), Number)) : 1);
  const widths = fields.map(([name, field]) => [name, widthOf(field) * steps(axisOf(name, field))]);

  const fetched = [...lengths, ...fields.filter(([, field]) => field.late).map(([name]) => `_has.${name}`)];
  let total = 0;
  for (const [name, width] of widths.toSorted((a, b) => a[1] - b[1])) {
    if (total + width > mostBytes) break;
    total += width;
    fetched.push(name);
  }
  const n = Math.min(Math.floor(mostBytes / total), shownRows);
  const measured = ahead && ahead.get("_id").slice(-n); // rows that have come since may be longer
  return scan({ ...(ahead ? { from: measured[0] ?? 0, n: measured.length } : { newest: n }), fields: fetched.join() });
}

/** Shows the newest rows. A scan counts as no draw, and takes nothing from a queue. */
export async function recentRows(table) {
  const columns = await fetchNewest(table);
  if (columns.get("_id").length === 0) return el("p.nothing", "The table holds no rows.");

  const own = Object.entries({ _id: "int64", _group: "int64", _version: "int64", _stream: "int64", _priority: "float32" })
    .filter(([name]) => columns.has(name));
  const all = [...own.map(([name, dtype]) => [name, { dtype }]), ...Object.entries(table.fields)];
  const rows = Array.from(columns.get("_id"), (_, row) => all.map(([name, field]) => cell(table, name, field, columns, row)));
  return grid(all.map(([name, field]) => [name, el("small", spec(field))]), rows.reverse());
}
