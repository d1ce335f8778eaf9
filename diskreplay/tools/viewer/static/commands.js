// The keys and the buttons. A button runs the command that its data-command attribute names.

import { addressOf } from "./address.js";
import { listDeleted, listHistory } from "./dialogs.js";
import { $, element } from "./dom.js";
import { isSaving, label, markExpert, note, remove, restore, trim, undo } from "./edits.js";
import { setListing, turnPage } from "./list.js";
import { changeSpeed, seek, togglePlaying, zoom } from "./playback.js";
import { attempt, state, update } from "./state.js";
import { move } from "./take.js";

const TYPING_PAUSE_MS = 200;
const KEY_NAMES = { " ": "Space", ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓" };

const stepBy = (steps) => (event) => seek(state.step + steps * (event.shiftKey ? 10 : 1));

const viewing = {
  play: { keys: [" "], help: "Play or pause", run: togglePlaying },
  back: { keys: ["ArrowLeft"], help: "One step back, or ten with Shift", run: stepBy(-1) },
  forward: { keys: ["ArrowRight"], help: "One step on, or ten with Shift", run: stepBy(1) },
  first: { keys: ["Home"], help: "First step", run: () => seek(0) },
  last: { keys: ["End"], help: "Last step", run: () => seek(Infinity) },
  slower: { keys: ["-"], help: "Slower", run: () => changeSpeed(-1) },
  faster: { keys: ["+", "="], help: "Faster", run: () => changeSpeed(1) },
  zoomIn: { keys: ["i"], help: "Zoom the plots in", run: () => zoom(1 / 4) },
  zoomOut: { keys: ["o"], help: "Zoom the plots out", run: () => zoom(4) },
  next: { keys: ["ArrowDown", "j"], help: "Next episode", run: () => move(1) },
  previous: { keys: ["ArrowUp", "k"], help: "Previous episode", run: () => move(-1) },
  nextPage: { keys: ["PageDown"], help: "Next page of the table", run: () => turnPage(1) },
  previousPage: { keys: ["PageUp"], help: "Previous page of the table", run: () => turnPage(-1) },
  search: { keys: ["/"], help: "Search. Enter opens the first match", run: () => $("#search").select() },
  copyLink: { keys: ["c"], help: "Copy the link to this step", run: copyLink },
  history: { keys: ["h"], help: "History and tags", run: listHistory },
  help: { keys: ["?"], help: "These keys", run: () => $("#help").showModal() },
};
const editing = {
  success: { keys: ["s"], help: "Mark as success, and go on", run: onScreen((facts) => label(facts, true)) },
  failure: { keys: ["f"], help: "Mark as failure, and go on", run: onScreen((facts) => label(facts, false)) },
  delete: { keys: ["x"], help: "Delete, and go on", run: onScreen(remove) },
  unlabel: { keys: ["u"], help: "Remove the mark of success or failure", run: onScreen((facts) => label(facts, null)) },
  note: { keys: ["n"], help: "Write a note", run: () => note(state.shown.facts) },
  trimStart: { keys: ["["], help: "Remove the steps before the playhead", run: onScreen((facts) => trim(facts, "first")) },
  trimEnd: { keys: ["]"], help: "Remove the steps after the playhead", run: onScreen((facts) => trim(facts, "last")) },
  expert: { keys: ["e"], help: "Mark as expert", run: onScreen(markExpert) },
  undo: { keys: ["z"], help: "Undo the latest edit", run: () => (isSaving() ? ignore() : undo()) },
  deleted: { keys: ["d"], help: "List deleted episodes", run: () => listDeleted(restore) },
};

// An edit acts only on a take that was on screen when its key went down, and that is not about to leave it.
function onScreen(edit) {
  return (event) => {
    const { take, shown, loading } = state;
    const wasSeen = take && take.facts.id === shown.facts?.id && shown.since <= event.timeStamp;
    if (wasSeen && !loading && !isSaving()) edit(shown.facts);
    else ignore();
  };
}

function ignore() {
  const cause = isSaving() ? "an edit was being saved" : state.take || state.loading ? "the episode was loading" : "no episode is open";
  update({ notice: `That key did nothing, since ${cause}.` });
}

function copyLink() {
  attempt("link", async () => {
    await navigator.clipboard.writeText(new URL(addressOf(state), location.href).href);
    update({ notice: "Link copied. It works until the viewer is stopped." });
  });
}

function run(command, event) {
  const isEdit = Object.values(editing).includes(command);
  if (isEdit && (event.repeat || event.detail > 1)) return; // a held key or a double click is one edit
  if (isEdit && !state.store.editable) {
    const reason = state.store.tag === null ? "Start it with --edit to change the store" : "A tag never changes";
    return update({ notice: `This viewer only reads. ${reason}.` });
  }
  if (state.notice) update({ notice: "" });
  command.run(event);
}

function onKey(event) {
  const { target } = event;
  if (event.key === "Enter" && event.repeat) event.preventDefault(); // it would press a button again and again
  const isShortcut = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
  if (isShortcut || $("dialog[open]")) return;
  if (target.matches("input:not([type=range]), select")) {
    if (event.key === "Escape") {
      event.preventDefault();
      target.blur();
    }
    return;
  }
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const command = Object.values({ ...viewing, ...editing }).find(({ keys }) => keys.includes(key));
  if (!command) return;
  event.preventDefault();
  run(command, event);
}

function bindSearch(box) {
  let timer;
  const search = () => {
    clearTimeout(timer);
    delete box.dataset.isAhead;
    setListing({ q: box.value });
  };
  box.oninput = () => {
    clearTimeout(timer);
    box.dataset.isAhead = true; // of the state, which must not overwrite it
    timer = setTimeout(search, TYPING_PAUSE_MS);
  };
  box.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    box.blur();
    search();
    move(1, { fromStart: true });
  };
}

export function bindCommands() {
  const commands = { ...viewing, ...editing };
  for (const { keys, help } of Object.values(state.store.editable ? commands : viewing)) {
    const names = keys.map((key) => KEY_NAMES[key] ?? (key.length === 1 ? key.toUpperCase() : key));
    $("#help dl").append(element("dt", {}, ...names.map((name) => element("kbd", {}, name))), element("dd", {}, help));
  }
  for (const button of document.querySelectorAll("[data-command]")) {
    button.onclick = (event) => {
      if (event.detail) button.blur(); // so that a later Enter does not press it again
      run(commands[button.dataset.command], event);
    };
  }
  addEventListener("keydown", onKey);
  addEventListener("beforeunload", (event) => state.saves.length && event.preventDefault());
  bindSearch($("#search"));
  $("#scrub").oninput = () => seek(Number($("#scrub").value));
  $("#speed").onchange = () => {
    update({ speed: Number($("#speed").value) });
    $("#speed").blur();
  };
}
