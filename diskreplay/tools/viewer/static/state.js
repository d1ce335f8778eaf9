// All that the page knows. Only `update` changes it, and a value is replaced, never changed in place.

export const state = {
  store: null, // its name, its rate, and whether it can be edited

  // The table.
  listing: { q: "", sort: "position", descending: false },
  turn: { offset: 0 }, // which page is wanted: the one from `offset`, or the one `around` an episode
  page: null,
  counts: null,
  flagging: null,

  // Which episode. While it is `loading`, the `take` on screen is still the one before.
  wanted: null, // its id
  cursor: null, // its place in the table's order, from which the review goes on
  loading: false,
  take: null, // its facts, how its fields are shown, and its clips
  absence: "", // why there is no take
  shown: { facts: undefined, since: 0 }, // the facts that have been drawn, and when that episode came on screen

  // Which step. Until its clip has come, the `frame` on screen is still the one before.
  step: 0,
  frame: null, // a step, and the clip that holds it
  playing: false,
  speed: 1,

  // The plots.
  zoom: null, // the steps from `start` up to `stop`, or null for all
  firsts: {}, // by field, the first dimension that is shown
  alone: {}, // by field, the line that is shown by itself
  plots: null,
  flags: [],

  // Edits.
  saves: [], // those that are waiting or, with an `error`, have failed
  undo: null, // the entry of the history that an undo would take back
  ownEntries: [], // the numbers of the entries that this tab has made
  edited: [], // the ids of the episodes that this tab has edited, to which K returns under any search

  notice: "",
  problems: {}, // by what has failed. Each goes once that works again.
};

const watchers = [];
let isDrawDue = false;

export function update(changes) {
  Object.assign(state, changes);
  if (!isDrawDue) requestAnimationFrame(draw);
  isDrawDue = true;
}

// Update only the values that differ, since drawing again takes away the focus and the selected text.
export function updateChanged(changes) {
  const differs = ([name, value]) => JSON.stringify(value) !== JSON.stringify(state[name]);
  update(Object.fromEntries(Object.entries(changes).filter(differs)));
}

// Call `show` before the next paint whenever one of the values that `choose` returns has been replaced.
export function watch(choose, show) {
  watchers.push({ choose, show, values: null });
}

function draw() {
  isDrawDue = false;
  for (const watcher of watchers) {
    const values = watcher.choose(state);
    if (watcher.values?.every((value, number) => value === values[number])) continue;
    watcher.values = values;
    watcher.show(...values);
  }
}

export function setProblem(source, message) {
  updateChanged({ problems: { ...state.problems, [source]: message || undefined } });
}

const running = new Map();

// Run a job in place of any earlier one of that name, which is aborted. If it fails, that shows until one succeeds.
export async function attempt(name, job) {
  abandon(name);
  const controller = new AbortController();
  running.set(name, controller);
  try {
    await job(controller.signal);
    if (!controller.signal.aborted) setProblem(name, null);
  } catch (error) {
    if (!controller.signal.aborted) setProblem(name, error.message);
  }
}

export function abandon(...names) {
  for (const name of names) running.get(name)?.abort();
}
