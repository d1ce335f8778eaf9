// Draw the header: the store, what an undo would be, saves that wait or have failed, and problems.

import { $, element } from "./dom.js";
import { discard, reviseNote, send } from "./edits.js";
import { watch } from "./state.js";

watch(
  ({ store }) => [store],
  (store) => {
    if (!store) return;
    document.title = `${store.name} · diskreplay`;
    document.body.classList.toggle("editable", store.editable);
    $("#store").textContent = store.name;
    $("#mode").textContent = store.editable ? "editing" : store.tag === null ? "read-only" : `tag ${store.tag}, read-only`;
  },
);

watch(
  ({ notice }) => [notice],
  (notice) => Object.assign($("#status"), { textContent: notice, title: notice }),
);

watch(
  ({ undo }) => [undo],
  (undo) => {
    $("#undo span").textContent = undo ? `Undo the ${undo.text}` : "Nothing to undo";
    Object.assign($("#undo"), { disabled: !undo, title: undo?.text ?? "" });
  },
);

watch(
  ({ problems }) => [problems],
  ({ search, ...others }) => {
    $("#search-error").textContent = search ?? "";
    const messages = new Set(Object.values(others).filter(Boolean));
    $("#problems").replaceChildren(...[...messages].map((message) => element("p", { className: "error" }, message)));
  },
);

watch(
  ({ saves }) => [saves],
  (saves) => {
    $("#saving").textContent = saves.filter((save) => !save.error).map(({ title }) => `Saving: ${title}…`).join(" ");
    $("#failures").replaceChildren(...saves.filter((save) => save.error).map(failure));
  },
);

function failure(save) {
  const { edit, title, error } = save;
  const button = (text, action) => element("button", { onclick: action }, text);
  return element(
    "p",
    { className: "error" },
    element("span", {}, element("b", {}, "Not saved. "), `${title}: ${error}`),
    ...(edit.action === "note" ? [element("q", {}, edit.text), button("Edit", () => reviseNote(edit))] : []),
    button("Try again", () => send(save)),
    button("Discard", () => discard(save)),
  );
}
