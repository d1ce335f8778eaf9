// Move from episode to episode, and edit them. Actions take turns, so that a fast typist's keys each reach their own take.

import { $, complain, counted, element, say, spell } from "./dom.js";
import { get, post } from "./server.js";

export class Review {
  selected = null;
  opening = Promise.resolve();
  #queue = Promise.resolve();
  #deleted = [];
  #failures = 0;

  constructor(table, player) {
    Object.assign(this, { table, player });
  }

  choose(id, play = true) {
    return this.#inTurn(() => this.#select(id, play));
  }

  // Show the selected episode as it is now that it has grown or been trimmed.
  reopen() {
    return this.#inTurn(() => (this.opening = this.player.open(this.selected, { inPlace: true })));
  }

  move(direction, play = true) {
    return this.#inTurn(async () => {
      const id = await this.table.neighbour(direction);
      if (id !== null) this.#select(id, play);
    });
  }

  label(success) {
    if (success === null) return this.#editInPlace(() => ({ action: "label", success }), "no label");
    return this.#editAndMoveOn({ action: "label", success }, success ? "success" : "failure");
  }

  delete() {
    return this.#editAndMoveOn({ action: "delete" }, "deleted. Z brings it back");
  }

  // Without an id, this restores the episode that was last deleted on this page.
  restore(id) {
    return this.#inTurn(async () => {
      id ??= this.#deleted.at(-1);
      if (id === undefined) return say("Nothing was deleted here. Press D for earlier deletions.");
      await this.#save(id, { action: "restore" }, "restored");
      this.#deleted = this.#deleted.filter((each) => each !== id);
      await this.table.load({ around: id, fresh: true });
      this.#select(id, false);
    });
  }

  note() {
    return this.#editInPlace(async (episode) => {
      const text = await ask(`Note on episode ${episode.position}`, "", "Save", new Map(episode.info).get("note") ?? "");
      return text !== null && { action: "note", text };
    }, "note");
  }

  // The step at the playhead is kept.
  trim(side) {
    return this.#editInPlace(async ({ position, length }) => {
      const { step } = this.player;
      this.player.seek(step);
      const [start, stop] = side === "start" ? [step, length] : [0, step + 1];
      const lost = length - (stop - start);
      if (!lost) return say(`Move the playhead to the ${side === "start" ? "first" : "last"} step to keep.`);
      const question = `Remove the ${side === "start" ? "first" : "last"} ${counted(lost, "step")}? This cannot be undone.`;
      if ((await ask(`Trim episode ${position}`, question, "Trim")) === null) return;
      this.player.seek(step - start);
      return { action: "trim", start, stop, length };
    }, "trimmed");
  }

  markExpert() {
    return this.#editInPlace(async ({ position, expert }) => {
      if (expert) return say("It is expert already.");
      const answer = await ask(`Mark episode ${position} as expert`, "This cannot be undone.", "Mark");
      return answer !== null && { action: "expert" };
    }, "expert");
  }

  async listDeleted() {
    const { total, columns } = await get("deleted");
    const dialog = $("#deleted");
    const rows = columns.id.map((id, row) => {
      const onclick = () => {
        dialog.close();
        this.restore(id);
      };
      const cells = [`id ${id}`, counted(columns.length[row], "step"), `return ${spell(columns.return[row])}`, spell(columns.task?.[row])];
      const restore = element("td", {}, element("button", { onclick }, "Restore"));
      return element("tr", {}, ...cells.map((text) => element("td", {}, text)), restore);
    });
    const listed = total > rows.length ? ` The ${rows.length} with the highest ids are listed.` : "";
    $("#deleted p").textContent = `${counted(total, "episode")} can be restored until the store is compacted.${listed}`;
    $("#deleted tbody").replaceChildren(...rows);
    dialog.showModal();
  }

  // Once an action fails, the keys that were typed behind it are dropped: they were meant for later episodes.
  #inTurn(action) {
    const failures = this.#failures;
    this.#queue = this.#queue
      .then(() => failures === this.#failures && action())
      .catch((error) => {
        this.#failures++;
        complain(error);
      });
    return this.#queue;
  }

  #select(id, play) {
    this.selected = id;
    history.replaceState(null, "", `#id=${id}`);
    this.table.select(id);
    this.opening = this.player.open(id, { play });
  }

  async #save(id, edit, outcome) {
    const row = this.table.row(id);
    const saved = await post(`episodes/${id}`, edit);
    say(`Saved. ${row ? `Episode ${row.position}` : `Episode with id ${id}`}: ${outcome}.`, "good");
    return saved.id;
  }

  #editAndMoveOn(edit, outcome) {
    return this.#inTurn(async () => {
      const id = this.selected;
      if (id === null) return;
      const deletes = edit.action === "delete";
      let next = await this.table.neighbour(1);
      if (deletes) next ??= await this.table.neighbour(-1);
      await this.#save(id, edit, outcome);
      if (deletes) this.#deleted.push(id);

      if (next !== null) {
        this.#select(next, true);
      } else if (deletes) {
        this.selected = null;
        this.player.close("No episode is left in the list.");
      } else {
        this.opening = this.player.open(id, { inPlace: true });
      }
      this.table.load({ around: this.selected, fresh: true });
    });
  }

  // `prepare` is given the episode, and returns the edit, or nothing if there is to be none.
  #editInPlace(prepare, outcome) {
    return this.#inTurn(async () => {
      await this.opening;
      const { episode } = this.player;
      const edit = episode?.id === this.selected && (await prepare(episode));
      if (!edit) return;
      const id = await this.#save(episode.id, edit, outcome);
      if (id === episode.id) this.opening = this.player.open(id, { inPlace: true });
      else this.#select(id, false);
      this.table.load({ around: id, fresh: true });
    });
  }
}

// Resolves to null if the user cancels. With `text`, it lets them edit that, and resolves to the result.
function ask(title, question, verb, text) {
  const dialog = $("#ask");
  $("#ask h2").textContent = title;
  $("#ask p").textContent = question;
  $("#ask .primary").textContent = verb;
  Object.assign($("#ask input"), { value: text ?? "", hidden: text === undefined });
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue ? $("#ask input").value : null)));
}
