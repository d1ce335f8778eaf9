// What you see is what you edit. Each edit is given the facts of the take that was on screen when its key went down.

import { ask } from "./dialogs.js";
import { counted } from "./dom.js";
import { refreshList } from "./list.js";
import { seek } from "./playback.js";
import { get, post } from "./server.js";
import { abandon, attempt, state, update, updateChanged } from "./state.js";
import { move, open, refreshTake, reopen, standStill } from "./take.js";

const MOST_EDITED = 200;

export const isSaving = () => state.saves.some((each) => !each.error);
const nameOf = (facts) => `episode ${facts.position} (id ${facts.id})`;

export function label(facts, success) {
  const words = { true: "Success", false: "Failure", null: "No label" }[success];
  save({ action: "label", id: facts.id, success }, `${words} for ${nameOf(facts)}`, success === null ? refreshTake : () => move(1));
}

export function remove(facts) {
  save({ action: "delete", id: facts.id }, `Deletion of ${nameOf(facts)}`, () => move(1, { orBack: true }));
}

export function restore(id) {
  save({ action: "restore", id }, `Restoring of id ${id}`, () => open(id), null);
}

// The box opens at once, whatever is loading, so that the note's first letters cannot run as commands.
export async function note(facts) {
  if (!facts) return ask({ title: "Note", question: "No episode is on screen.", text: "" });
  const unsaved = state.saves.findLast(({ edit }) => edit.action === "note" && edit.id === facts.id);
  const stored = unsaved && !unsaved.error ? unsaved.edit.text : facts.note;
  const question = unsaved?.error && stored ? `It will replace the stored note: ${stored}` : "";
  const text = await ask({ title: `Note on ${nameOf(facts)}`, question, verb: "Save", text: unsaved?.edit.text ?? stored });
  if (text !== null) save({ action: "note", id: facts.id, text, was: stored }, `Note on ${nameOf(facts)}`, refreshTake);
}

// Go back to a note that was not saved, beside the one that is stored now.
export function reviseNote({ id }) {
  return attempt("note", async (signal) => note(await get(`episodes/${id}`, {}, signal)));
}

// The step on screen is kept.
export async function trim(facts, side) {
  const { step } = state.frame;
  seek(step);
  const [start, stop] = side === "first" ? [facts.first, step] : [step + 1, facts.stop];
  if (start >= stop) return update({ notice: `Move the playhead to the ${side} step to keep.` });
  const steps = `the ${side} ${counted(stop - start, "step")}`;
  const question = get(`episodes/${facts.id}/outcomes/${start}/${stop}`, { version: facts.version }).then(
    (lost) => `Remove ${steps}? ${lossesIn(lost)}`,
  );
  if ((await ask({ title: `Trim ${nameOf(facts)}`, question, verb: "Trim" })) === null) return;
  const kept = side === "first" ? { start: step, stop: null } : { start: 0, stop: step + 1 };
  const edit = { action: "trim", id: facts.id, ...kept, seen: [facts.version, facts.stop] };
  save(edit, `Trim of ${steps} of ${nameOf(facts)}`, () => reopen(side === "first" ? 0 : step));
}

function lossesIn({ rewarded, reward, terminates }) {
  const losses = [rewarded && `a reward of ${reward} in ${counted(rewarded, "step")}`, terminates && "the termination"];
  return losses.some(Boolean) ? `That drops ${losses.filter(Boolean).join(" and ")}.` : "They hold no reward and no termination.";
}

// The episode gets a new id, and the review still goes on from where it was.
export async function markExpert(facts) {
  if (facts.expert) return update({ notice: "It is expert already." });
  if (facts.end === "open") return update({ notice: "It is still being recorded. Wait until it ends." });
  const { cursor, step } = state;
  const question = "It is copied to the expert segment, which a ring never evicts, and gets a new id.";
  if ((await ask({ title: `Mark ${nameOf(facts)} as expert`, question, verb: "Mark" })) === null) return;
  save({ action: "expert", id: facts.id }, `Expert mark for ${nameOf(facts)}`, ({ id }) => open(id, { cursor, step }));
}

// The server refuses if the entry that the page names is no longer the latest.
export async function undo() {
  const entry = state.undo;
  if (!entry) return update({ notice: "There is nothing to undo." });
  if (!state.ownEntries.includes(entry.number)) {
    const question = `This tab did not make the latest edit: the ${entry.text}, on ${new Date(entry.time).toLocaleString()}.`;
    if ((await ask({ title: "Undo an edit from elsewhere?", question, verb: "Undo it" })) === null) return;
  }
  const show = ({ id }) => (id === null ? refreshTake() : open(id));
  save({ action: "undo", entry: entry.number }, `Undo of the ${entry.text}`, show, null);
}

export function refreshUndo() {
  if (!state.store.editable || isSaving()) return;
  return attempt("undo", async (signal) => updateChanged({ undo: await get("undo", {}, signal) }));
}

// `then` runs once the edit is saved, if the page is still at the episode `whileAt`, or for null in any case.
function save(edit, title, then, whileAt = edit.id) {
  const isReplaced = (other) => other.error && other.edit.id === edit.id && other.edit.action === edit.action;
  update({ saves: state.saves.filter((other) => !isReplaced(other)) });
  send({ edit: { ...edit, key: crypto.randomUUID() }, title, then, whileAt });
}

let sending = Promise.resolve();

// Saves take turns. Sending one again is safe, since the server knows it by its key.
export function send(given) {
  const waiting = { ...given, error: null };
  abandon("undo");
  if (given.edit.id === state.wanted) standStill();
  update({ saves: [...state.saves.filter((other) => other !== given), waiting], notice: "" });
  sending = sending.then(async () => {
    try {
      const answer = await post("edits", waiting.edit);
      const edited = [...state.edited, answer.id].filter((id) => id !== null).slice(-MOST_EDITED);
      update({ edited, undo: answer.undo, ownEntries: [...state.ownEntries, answer.entry], notice: `Saved: ${waiting.title}.` });
      const isStillThere = waiting.whileAt === null || (waiting.whileAt === state.wanted && !state.loading);
      const shown = isStillThere && waiting.then(answer);
      if (!state.loading) await shown; // so that the next key acts on what is stored now
      discard(waiting);
      if (!state.loading) refreshList();
    } catch (error) {
      update({ saves: state.saves.map((other) => (other === waiting ? { ...waiting, error: error.message } : other)) });
    }
  });
}

export function discard(given) {
  update({ saves: state.saves.filter((other) => other !== given) });
}
