// Start the page: its parts, its keys, and its watch on the store.

import { $, complain, element, say } from "./dom.js";
import { Player } from "./player.js";
import { Review } from "./review.js";
import { get } from "./server.js";
import { Table } from "./table.js";

const store = await get("store");
const player = new Player(store.fps);
const table = new Table((id) => {
  review.choose(id);
  scrollTo(0, 0); // in a narrow window the player is above the table
});
const review = new Review(table, player);

// A button runs the command that its data-command attribute names.
const viewing = {
  play: { keys: [" "], help: "Play or pause", run: () => player.toggle() },
  back: { keys: ["ArrowLeft"], help: "One step back, or ten with Shift", run: (steps) => player.seek(player.step - steps) },
  forward: { keys: ["ArrowRight"], help: "One step on, or ten with Shift", run: (steps) => player.seek(player.step + steps) },
  first: { keys: ["Home"], help: "First step", run: () => player.seek(0) },
  last: { keys: ["End"], help: "Last step", run: () => player.seek(Infinity) },
  slower: { keys: ["-"], help: "Slower", run: () => player.changeSpeed(-1) },
  faster: { keys: ["+", "="], help: "Faster", run: () => player.changeSpeed(1) },
  next: { keys: ["ArrowDown", "j"], help: "Next episode", run: () => review.move(1) },
  previous: { keys: ["ArrowUp", "k"], help: "Previous episode", run: () => review.move(-1) },
  nextPage: { keys: ["PageDown"], help: "Next page of the table", run: () => table.turn(1) },
  previousPage: { keys: ["PageUp"], help: "Previous page of the table", run: () => table.turn(-1) },
  search: { keys: ["/"], help: "Search. Enter opens the first match", run: () => $("#search").select() },
  copyLink: { keys: ["c"], help: "Copy this episode's link", run: copyLink },
  help: { keys: ["?"], help: "These keys", run: () => $("#help").showModal() },
};
const editing = {
  success: { keys: ["s"], help: "Mark as success, and go on", run: () => review.label(true) },
  failure: { keys: ["f"], help: "Mark as failure, and go on", run: () => review.label(false) },
  delete: { keys: ["x"], help: "Delete, and go on", run: () => review.delete() },
  restore: { keys: ["z"], help: "Restore the last deleted episode", run: () => review.restore() },
  deleted: { keys: ["d"], help: "List deleted episodes", run: () => review.listDeleted() },
  unlabel: { keys: ["u"], help: "Remove the mark of success or failure", run: () => review.label(null) },
  note: { keys: ["n"], help: "Write a note", run: () => review.note() },
  trimStart: { keys: ["["], help: "Remove the steps before the playhead", run: () => review.trim("start") },
  trimEnd: { keys: ["]"], help: "Remove the steps after the playhead", run: () => review.trim("end") },
  expert: { keys: ["e"], help: "Mark as expert", run: () => review.markExpert() },
};
const commands = store.editable ? { ...viewing, ...editing } : viewing;
const KEY_NAMES = { " ": "Space", ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓" };

async function copyLink() {
  await navigator.clipboard.writeText(location.href);
  say("Link copied. It works until the viewer is stopped.");
}

function run(command, steps = 1) {
  Promise.resolve(command.run(steps)).catch(complain);
}

function onKey(event) {
  const { target } = event;
  const isShortcut = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
  if (isShortcut || $("dialog[open]")) return;
  if (target.matches("#search, select")) {
    if (event.key === "Escape") {
      event.preventDefault();
      target.blur();
    }
    return;
  }
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const hasKey = (command) => command.keys.includes(key);
  const edit = Object.values(editing).find(hasKey);
  const command = edit ?? Object.values(viewing).find(hasKey);
  if (!command) return;
  event.preventDefault();
  if (edit && !store.editable) say("This viewer only reads. Start it with --edit to change the store.");
  else if (!(edit && event.repeat)) run(command, event.shiftKey ? 10 : 1); // a key held down must not edit a row of takes
}

function linkedEpisode() {
  const match = /^#id=(\d+)$/.exec(location.hash);
  return match && Number(match[1]);
}

// Repeat a job for as long as the page is open. A slow one rests longer, so that it leaves a recorder its processor.
async function keepDoing(job, leastRestMs) {
  for (;;) {
    const began = performance.now();
    if (!document.hidden) await job().catch(complain);
    await new Promise((resolve) => setTimeout(resolve, Math.max(leastRestMs, 10 * (performance.now() - began))));
  }
}

async function followStore() {
  await table.follow();
  const { episode } = player;
  const row = episode?.id === review.selected && table.row(episode.id);
  if (row) player.renumber(row.position);
  if (row && (row.length !== episode.length || row.end !== episode.end)) await review.reopen();
  if (review.selected === null) await review.move(1, false);
}

document.title = `${store.name} · diskreplay`;
document.body.classList.toggle("editable", store.editable);
$("#store").textContent = store.name;
$("#mode").textContent = store.editable ? "editing" : "read-only";
for (const { keys, help } of Object.values(commands)) {
  const names = keys.map((key) => KEY_NAMES[key] ?? (key.length === 1 ? key.toUpperCase() : key));
  $("#help dl").append(element("dt", {}, ...names.map((name) => element("kbd", {}, name))), element("dd", {}, help));
}
for (const button of document.querySelectorAll("[data-command]")) {
  button.onclick = () => run(commands[button.dataset.command]);
}
addEventListener("keydown", onKey);
addEventListener("hashchange", () => linkedEpisode() !== null && review.choose(linkedEpisode(), false));

player.close("No episode is open.");
await table.load({ around: linkedEpisode(), fresh: true });
await (linkedEpisode() === null ? review.move(1, false) : review.choose(linkedEpisode(), false));
await review.opening; // before the flags, which keep the server busy for a while
keepDoing(() => table.loadFlags(), 5000);
keepDoing(followStore, 1500);
