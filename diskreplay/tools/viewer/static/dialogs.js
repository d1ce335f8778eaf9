// The boxes that open over the page. While one is open, no key is a command.

import { $, count, counted, element, spell } from "./dom.js";
import { get } from "./server.js";
import { attempt, state } from "./state.js";

// Resolves to null if the user cancels, and otherwise to the `text` as they have edited it.
// A `question` may be a promise, and cannot be agreed to before it shows. Without a `verb`, it never can.
export function ask({ title, question, verb, text }) {
  const dialog = $("#ask");
  const [yes, input] = [$("#ask .primary"), $("#ask input")];
  const paragraph = element("p", {}, "Checking…");
  const allow = (words, isAllowed) => {
    paragraph.textContent = words;
    if (paragraph.isConnected) yes.ariaDisabled = !isAllowed;
  };
  $("#ask h2").textContent = title;
  $("#ask p").replaceWith(paragraph);
  Object.assign(yes, { textContent: verb ?? "Save", ariaDisabled: true });
  Object.assign(input, { value: text ?? "", hidden: text === undefined });
  if (typeof question === "string") allow(question, verb !== undefined);
  else question.then((words) => allow(words, true)).catch((error) => allow(error.message, false));
  dialog.showModal();

  return new Promise((resolve) => {
    dialog.oncancel = () => resolve(null);
    $("#ask form").onsubmit = (event) => {
      if (event.submitter !== yes) resolve(null);
      else if (yes.ariaDisabled === "true") event.preventDefault();
      else resolve(input.value);
    };
  });
}

// Open a box at once, and fill it with what `load` resolves to.
function list(title, load) {
  $("#list h2").textContent = title;
  $("#list div").replaceChildren("Loading…");
  $("#list").showModal();
  attempt("dialog", async (signal) => $("#list div").replaceChildren(...(await load(signal))));
}

function table(rows) {
  return element("table", {}, ...rows.map((cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)))));
}

export function listDeleted(onRestore) {
  list("Deleted episodes", async (signal) => {
    const { total, columns } = await get("deleted", {}, signal);
    const rows = columns.id.map((id, row) => {
      const onclick = () => {
        $("#list").close();
        onRestore(id);
      };
      const facts = [counted(columns.length[row], "step"), `return ${columns.return[row]}`, spell(columns.task?.[row])];
      return [`id ${id}`, ...facts, element("button", { onclick }, "Restore")];
    });
    const listed = total > rows.length ? ` The ${rows.length} with the highest ids are listed.` : "";
    return [element("p", { className: "faint" }, `${counted(total, "episode")} can be restored until the store is compacted.${listed}`), table(rows)];
  });
}

export function listHistory() {
  list("History and tags", async (signal) => {
    const { entries, total, tags } = await get("history", {}, signal);
    const links = tags.map((tag) => element("a", { className: "chip tag", href: addressAt(tag) }, tag));
    if (state.store.tag !== null) links.unshift(element("a", { className: "chip tag", href: addressAt(null) }, "the store as it is now"));
    const rows = entries.map(({ number, time, text, undone }) => {
      const marks = [state.ownEntries.includes(number) && "this tab", undone && "undone", number === state.undo?.number && "next to undo"];
      return [String(number), time ? new Date(time).toLocaleString() : "", text, element("small", {}, marks.filter(Boolean).join(", "))];
    });
    return [
      element("p", { className: "chips" }, ...(links.length ? ["Open", ...links] : ["There are no tags."])),
      rows.length ? table(rows) : element("p", {}, "There are no edits."),
      element("p", { className: "faint" }, total > rows.length ? `These are the latest of ${count(total)}.` : ""),
    ];
  });
}

function addressAt(tag) {
  const parameters = new URLSearchParams(location.search);
  if (tag === null) parameters.delete("at");
  else parameters.set("at", tag);
  return `?${parameters}`;
}
