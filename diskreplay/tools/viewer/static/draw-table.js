// Draw the episode table.

import { addressOf } from "./address.js";
import { $, count, element, spell } from "./dom.js";
import { setListing } from "./list.js";
import { watch } from "./state.js";
import { open } from "./take.js";

watch(
  ({ listing }) => [listing.q],
  (q) => {
    if (!$("#search").dataset.isAhead && $("#search").value !== q) $("#search").value = q;
  },
);

watch(({ page }) => [page], drawPage);

// Another search, sort or page starts at its top.
watch(
  ({ page }) => [JSON.stringify(page?.listing), page?.offset],
  () => ($("#table-frame").scrollTop = 0),
);

watch(
  ({ page, wanted }) => [page, wanted],
  (page, wanted) => page?.rows.forEach(({ id }, row) => $("#table tbody").children[row].classList.toggle("selected", id === wanted)),
);

// The table scrolls to an episode once, when it has been opened and is listed.
let revealed = null;
watch(
  ({ page, wanted }) => [page, wanted],
  (page, wanted) => {
    const line = $("#table .selected");
    if (!line || wanted === revealed) return;
    revealed = wanted;
    reveal(line, $("#table-frame"));
  },
);

function drawPage(page) {
  if (!page) return;
  const { rows, leading, trailing, offset, total, listing } = page;
  const names = ["position", ...leading, "length", "flag", "return", "end", "segment", ...trailing, "id"];
  const hadFocus = $("#table thead").contains(document.activeElement);
  const firstCells = new Map(rows[0]?.cells);
  $("#table thead").replaceChildren(element("tr", {}, ...names.map((name) => heading(name, firstCells.get(name), listing))));
  $("#table tbody").replaceChildren(...rows.map((row) => line(row, names, listing)));
  if (hadFocus) $("#table [aria-sort] button")?.focus({ preventScroll: true });
  $("#page").textContent = total ? `${count(offset + 1)} to ${count(offset + rows.length)} of ${count(total)}` : "";
  $("[data-command=previousPage]").disabled = offset === 0;
  $("[data-command=nextPage]").disabled = offset + page.size >= total;
}

function heading(name, firstValue, { sort, descending }) {
  if (name === "flag") return element("th", {}, name);
  const onclick = () => setListing({ sort: name, descending: sort === name && !descending });
  const made = element("th", {}, element("button", { onclick, title: name }, name === "position" ? "#" : name));
  made.classList.toggle("number", typeof firstValue === "number");
  if (sort === name) made.ariaSort = descending ? "descending" : "ascending";
  return made;
}

// Every cell is a link, so that an episode can be opened in another tab.
function line({ id, cells, flags }, names, listing) {
  const values = new Map(cells);
  const href = addressOf({ listing, wanted: id, step: 0 });
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    open(id, { play: true });
    $("main").scrollTo(0, 0); // in a narrow window the player is above the table
  };
  const link = (name, ...content) => element("a", { href, tabIndex: name === "position" ? 0 : -1 }, ...content);
  const cell = (name) => {
    const value = values.get(name);
    if (name === "flag") return element("td", {}, link(name, ...flags.map((kind) => element("span", { className: "tag flag" }, kind))));
    if (typeof value === "boolean") return element("td", { className: value ? "good" : "bad", title: value }, link(name, value ? "✓" : "✗"));
    return element("td", { className: typeof value === "number" ? "number" : "", title: spell(value) }, link(name, spell(value)));
  };
  return element("tr", { onclick }, ...names.map(cell));
}

// Unlike scrollIntoView, this leaves the page alone, so a narrow window stays on the player.
function reveal(row, frame) {
  const margin = 2 * row.offsetHeight;
  const lowest = row.offsetTop + margin - frame.clientHeight;
  frame.scrollTop = Math.min(Math.max(frame.scrollTop, lowest), row.offsetTop - margin);
}
