// The two ways to find a table among many: the filter, and a link that ends in #table-NAME.
import { byId, counted, show } from "./dom.js";

const leastToFilter = 4;
const filter = byId("filter");
let pending = true; // whether the address may name something that has not been scrolled to

export function applyFilter() {
  const text = filter.value.trim().toLowerCase();
  const cards = [...byId("tables").children];
  for (const card of cards) card.hidden = !card.dataset.name.toLowerCase().includes(text);
  filter.hidden = cards.length < leastToFilter && !text;
  byId("filtered").hidden = !text;
  show(byId("filtered"), `${cards.filter((card) => !card.hidden).length} of ${counted(cards.length, "table")} shown`);
}

/** Goes to the part of the page that the address names, once it exists. The browser looks for it only at first. */
export function goToTarget() {
  const target = pending && byId(location.hash.slice(1));
  if (!target) return;
  if (target.hidden && target.dataset.name) {
    filter.value = "";
    applyFilter();
  }
  if (!target.checkVisibility()) return;
  pending = false;
  location.replace(location.hash);
}

filter.addEventListener("input", applyFilter);
addEventListener("hashchange", () => {
  pending = true;
  goToTarget();
});
