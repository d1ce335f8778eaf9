// The episode table, with its search box and its counts. The server filters, sorts and pages it.

import { $, complain, count, counted, element, spell } from "./dom.js";
import { get } from "./server.js";

const PAGE_ROWS = 100;
const TYPING_PAUSE_MS = 200;

export class Table {
  #page = { rows: [], info: [], offset: 0, total: 0, before: null, after: null };
  #sort = "position";
  #descending = false;
  #selected = null;
  #lastRow = 0; // where the selected episode was last listed, since an edit may take it out of the list
  #loads = 0;
  #loading = Promise.resolve();
  #counting = false;
  #countsAreStale = false;
  #flags = null;
  #shown = new Map();

  constructor(onChoose) {
    this.onChoose = onChoose;
    let timer;
    $("#search").oninput = () => {
      clearTimeout(timer);
      timer = setTimeout(() => this.load({ offset: 0 }), TYPING_PAUSE_MS);
    };
    $("#search").onkeydown = async (event) => {
      if (event.key !== "Enter") return;
      clearTimeout(timer);
      $("#search").blur();
      await this.load({ offset: 0 });
      if (this.#page.rows.length) onChoose(this.#page.rows[0].id);
    };
  }

  // With `fresh`, the server first looks for new commits. `around` is an episode whose page is wanted.
  load({ offset = this.#page.offset, around, fresh } = {}) {
    const load = ++this.#loads;
    const query = { q: $("#search").value, sort: this.#sort, descending: this.#descending || null };
    this.#loading = get("episodes", { ...query, offset, around, fresh }).then(
      (page) => {
        if (load !== this.#loads) return;
        $("#search-error").hidden = true;
        this.#page = page;
        this.#drawRows();
        if (around != null) this.#highlight(true);
        this.#loadCounts().catch(complain);
      },
      (error) => {
        if (load === this.#loads) Object.assign($("#search-error"), { textContent: error.message, hidden: false });
      },
    );
    return this.#loading;
  }

  // Look for changes, unless that would overtake a load that the user is waiting for.
  async follow() {
    await this.#settled();
    await this.load({ fresh: true });
  }

  async loadFlags() {
    this.#flags = await get("flags");
    this.#drawFlags();
  }

  turn(pages) {
    return this.load({ offset: this.#page.offset + pages * PAGE_ROWS });
  }

  row(id) {
    return this.#page.rows.find((row) => row.id === id);
  }

  select(id) {
    this.#selected = id;
    this.#highlight(true);
    if (!this.row(id)) this.load({ around: id });
  }

  // The id of the episode after (1) or before (-1) the selected one, or null if there is none.
  async neighbour(direction) {
    // Going forwards need not wait, since an edit changes only rows that have been passed.
    if (direction < 0 || !this.row(this.#selected)) await this.#settled();
    const { rows, before, after } = this.#page;
    const listed = rows.findIndex((row) => row.id === this.#selected);
    const wanted = listed >= 0 ? listed + direction : Math.min(this.#lastRow, rows.length) + Math.min(direction, 0);
    return rows[wanted]?.id ?? (wanted < 0 ? before : after);
  }

  async #settled() {
    let loading;
    do {
      loading = this.#loading;
      await loading;
    } while (loading !== this.#loading); // another load may have begun meanwhile
  }

  // Counting reads every episode's info, so only one such request is under way at a time.
  async #loadCounts() {
    this.#countsAreStale = true;
    if (this.#counting) return;
    this.#counting = true;
    try {
      while (this.#countsAreStale) {
        this.#countsAreStale = false;
        const summary = await get("summary", { q: $("#search").value }).catch(() => null); // the table shows errors
        if (summary) this.#drawCounts(summary);
      }
    } finally {
      this.#counting = false;
    }
  }

  // Drawing what is already there would take away the focus and the selected text.
  #isNew(part, content) {
    const spelled = JSON.stringify(content);
    const isNew = this.#shown.get(part) !== spelled;
    this.#shown.set(part, spelled);
    return isNew;
  }

  #drawRows() {
    const { rows, info, offset, total, before, after } = this.#page;
    if (!this.#isNew("rows", [this.#page, this.#sort, this.#descending])) return;
    const leading = ["task", "success", "is_success"].filter((name) => info.includes(name));
    const trailing = info.filter((name) => !leading.includes(name));
    const names = ["position", ...leading, "length", "flag", "return", "end", "segment", ...trailing, "id"];
    $("#table thead").replaceChildren(element("tr", {}, ...names.map((name) => this.#heading(name, rows[0]))));
    $("#table tbody").replaceChildren(
      ...rows.map((row) => element("tr", { onclick: () => this.onChoose(row.id) }, ...names.map((n) => cell(row, n)))),
    );
    $("#page").textContent = total ? `${count(offset + 1)} to ${count(offset + rows.length)} of ${count(total)}` : "";
    $("[data-command=previousPage]").disabled = before === null;
    $("[data-command=nextPage]").disabled = after === null;
    this.#highlight(false);
  }

  #heading(name, firstRow) {
    if (name === "flag") return element("th", {}, name);
    const onclick = async () => {
      this.#descending = this.#sort === name && !this.#descending;
      this.#sort = name;
      await this.load({ offset: 0 });
      $("#table [aria-sort] button")?.focus();
    };
    const heading = element("th", {}, element("button", { onclick, title: name }, name === "position" ? "#" : name));
    heading.classList.toggle("number", firstRow !== undefined && typeof valueOf(firstRow, name) === "number");
    if (this.#sort === name) heading.ariaSort = this.#descending ? "descending" : "ascending";
    return heading;
  }

  #highlight(scroll) {
    this.#page.rows.forEach((row, number) => {
      const line = $("#table tbody").children[number];
      line.classList.toggle("selected", row.id === this.#selected);
      if (row.id !== this.#selected) return;
      this.#lastRow = number;
      if (scroll) reveal(line, $("#table-frame"));
    });
  }

  #drawCounts(summary) {
    if (!this.#isNew("counts", [summary, $("#search").value])) return;
    const { episodes, steps, labelled, successes, tasks } = summary;
    const totals = [element("b", {}, counted(episodes, "episode")), element("span", {}, counted(steps, "step"))];
    if (labelled) {
      totals.push(element("span", {}, element("b", {}, rate(summary)), ` success (${count(successes)} of ${count(labelled)})`));
    }
    if (labelled && labelled < episodes) {
      totals.push(this.#chip(`${summary.success_key}=`, "", "unlabelled", count(episodes - labelled)));
    }
    $("#totals").replaceChildren(...totals);

    const chips = tasks.map((each) => {
      const figures = count(each.episodes) + (each.labelled ? ` · ${rate(each)}` : "");
      return this.#chip(`task=${quoted(each.task)}`, "", spell(each.task), figures);
    });
    const unlisted = summary.task_count - tasks.length;
    if (unlisted) chips.push(element("span", { className: "faint" }, `and ${count(unlisted)} more`));
    $("#tasks").replaceChildren(...chips);
    this.#drawFlags();
  }

  #drawFlags() {
    if (!this.#flags || !this.#isNew("flags", [this.#flags, $("#search").value])) return;
    const { kinds, episodes, read, watched } = this.#flags;
    const chips = kinds.map(([kind, number]) => this.#chip(`flag=${quoted(kind)}`, "flag", kind, count(number)));
    const checked = Math.min(read, watched ?? read);
    if (checked < episodes) {
      chips.push(element("span", { className: "faint" }, `Some flags come from a sample of ${count(checked)}.`));
    }
    $("#flag-counts").replaceChildren(...chips);
  }

  // A button that adds a term to the search, or takes it out again.
  #chip(term, className, label, figures) {
    const padded = () => ` ${$("#search").value} `;
    const isOn = () => padded().includes(` ${term} `);
    const onclick = () => {
      $("#search").value = (isOn() ? padded().replace(` ${term} `, " ") : padded() + term).trim();
      this.load({ offset: 0 });
    };
    const properties = { className: `chip ${className}`, title: label, ariaPressed: isOn(), onclick };
    return element("button", properties, element("span", {}, label), element("small", {}, figures));
  }
}

const rate = ({ successes, labelled }) => `${Math.round((100 * successes) / labelled)}%`;
const quoted = (value) => `"${String(value).replace(/["\\]/g, "\\$&")}"`;

function valueOf(row, name) {
  const isOwn = ["position", "id", "length", "return", "end", "segment"].includes(name);
  return isOwn ? row[name] : new Map(Object.entries(row.info)).get(name);
}

function cell(row, name) {
  if (name === "flag") return element("td", {}, ...row.flags.map((kind) => element("span", { className: "tag flag" }, kind)));
  const value = valueOf(row, name);
  if (typeof value === "boolean") return element("td", { className: value ? "good" : "bad", title: value }, value ? "✓" : "✗");
  return element("td", { className: typeof value === "number" ? "number" : "", title: spell(value) }, spell(value));
}

// Unlike scrollIntoView, this leaves the page alone, so a narrow window stays on the player.
function reveal(line, frame) {
  const margin = 2 * line.offsetHeight;
  const lowest = line.offsetTop + margin - frame.clientHeight;
  frame.scrollTop = Math.min(Math.max(frame.scrollTop, lowest), line.offsetTop - margin);
}
