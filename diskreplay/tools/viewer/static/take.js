// Open episodes, and follow the one on screen. A take replaces the one before all at once, when its first step is here.

import { Clips, frameOf } from "./clips.js";
import { clamp } from "./dom.js";
import { refreshCursor, turnTo } from "./list.js";
import { get, rest } from "./server.js";
import { abandon, attempt, setProblem, state, update, updateChanged } from "./state.js";

const JOBS_OF_A_TAKE = ["take", "step", "plots", "take's flags"];

// Without a `cursor`, the review will go on from where the episode is now.
export function open(id, options = {}) {
  return attempt("opening", (signal) => load(id, options, signal));
}

export function openFirst() {
  const rows = state.page?.rows ?? [];
  const row = rows.find(({ cells }) => new Map(cells).get("end") !== "open") ?? rows[0];
  if (row) return open(row.id);
  if (state.wanted === null) update({ absence: "No episode is listed." });
}

// Show the episode that is on screen again, as it is now or with other dimensions.
export function reopen(step = state.step) {
  return open(state.wanted, { step, cursor: state.cursor, play: state.playing });
}

let movesLeft = 0; // from keys that were pressed faster than the server answers

// Go to the next (1) or the previous (-1) episode of the table. With `orBack`, the last one leads to the one before.
// With `fromStart`, the next is the table's first.
export function move(direction, { orBack = false, fromStart = false } = {}) {
  movesLeft = direction + (fromStart ? 0 : movesLeft);
  beginLoading();
  return attempt("opening", async (signal) => {
    let place = { id: state.wanted, cursor: state.cursor };
    const start = place;
    const from = (backwards) => {
      const origin = fromStart ? {} : { ...place, also: state.edited };
      return get("neighbour", { ...state.listing, ...origin, backwards }, signal);
    };
    try {
      for (let done = 0; done < Math.abs(movesLeft); done++) place = (await from(movesLeft < 0)) ?? place;
      if (place === start && orBack) place = (await from(true)) ?? place;
    } catch (error) {
      if (signal.aborted) throw error;
      update({ notice: error.message }); // a mistake in the search
    }
    const moves = movesLeft;
    movesLeft = 0;
    if (place === start && moves) update({ notice: `${state.notice} The list ends here.`.trim() });
    if (place.id === null) return update({ loading: false });
    await load(place.id, { cursor: place.cursor, play: place !== start, step: place === start ? state.step : 0 }, signal);
  });
}

// Leave the server free for what comes next.
export function standStill() {
  state.take?.clips.stopReadingAhead();
  update({ playing: false });
}

function beginLoading() {
  abandon(...JOBS_OF_A_TAKE);
  standStill();
  update({ loading: true });
}

async function load(id, { step = 0, play = false, cursor = null }, signal) {
  movesLeft = 0;
  beginLoading();
  abandon("cursor");
  update({ wanted: id, step, cursor });
  if (cursor === null) refreshCursor();
  try {
    const { take, frame } = await fetchTake(id, step, signal);
    replaceTake({ take, frame, step: frame.step, playing: play, zoom: id === state.take?.facts.id ? state.zoom : null });
    take.clips.readAhead(frame.step, take.facts.stop);
    refreshPlots().then(refreshTakeFlags);
  } catch (error) {
    if (signal.aborted) throw error;
    close(error);
  }
  turnTo(id);
}

// A ring may be evicting the episode from its start, so each try keeps further ahead of that.
async function fetchTake(id, wanted, signal) {
  for (let margin = 0; ; margin = 2 * margin + 16) {
    try {
      const [facts, fields] = await Promise.all([get(`episodes/${id}`, {}, signal), get(`episodes/${id}/fields`, {}, signal)]);
      const clips = new Clips(facts, fields, state.firsts);
      signal.addEventListener("abort", () => clips === state.take?.clips || clips.close());
      const step = Math.min(Math.max(wanted, facts.first + margin), facts.stop - 1);
      const clip = await clips.holding(step);
      signal.throwIfAborted();
      return { take: { facts, fields, clips }, frame: frameOf(clip, step) };
    } catch (error) {
      if (!error.isOutdated) throw error;
      await rest(50);
    }
  }
}

function replaceTake(changes) {
  abandon(...JOBS_OF_A_TAKE);
  state.take?.clips.close();
  for (const job of JOBS_OF_A_TAKE) setProblem(job, null);
  update({ loading: false, plots: null, flags: [], ...changes });
}

function close(error) {
  const absence = `${error.message[0].toUpperCase()}${error.message.slice(1)} Press J for the next one.`;
  replaceTake({ take: null, frame: null, playing: false, absence });
}

// Look for what has happened to the take: new steps, evicted ones, or another tab's edits.
export function refreshTake() {
  if (state.loading || !state.take) return;
  return attempt("take", async (signal) => {
    const { take } = state;
    const before = take.facts;
    const facts = await get(`episodes/${before.id}`, {}, signal).catch((error) => {
      if (!error.isGone) throw error;
      if (!state.saves.some((save) => !save.error)) close(error); // else it may be this tab that is removing it
    });
    if (!facts || JSON.stringify(facts) === JSON.stringify(before)) return;
    if (facts.version !== before.version) return reopen();
    update({ take: { ...take, facts } });
    if (facts.first === before.first && facts.stop === before.stop) return;
    showStep(state.step);
    await refreshPlots();
    if (facts.end !== "open") refreshTakeFlags();
  });
}

let awaited = null; // the clips from which a step is being fetched

// While one step is on its way, later wishes wait, and only the last of them is fetched.
export function showStep(wanted) {
  if (state.loading || !state.take) return;
  const { facts, clips } = state.take;
  update({ step: clamp(wanted, facts.first, facts.stop - 1) });
  if (awaited === clips) return;
  awaited = clips;
  attempt("step", async (signal) => {
    try {
      while (state.frame.step !== state.step) {
        const { step } = state;
        const frame = frameOf(await clips.holding(step), step);
        signal.throwIfAborted();
        update({ frame, step: state.step === step ? frame.step : state.step });
        clips.readAhead(frame.step, state.take.facts.stop);
        keepInZoom(frame.step);
      }
    } catch (error) {
      if (signal.aborted) throw error;
      update({ step: state.frame.step, playing: state.playing && error.isOutdated === true });
      if (!error.isOutdated && !error.isGone) throw error;
      await refreshTake();
    } finally {
      if (awaited === clips) awaited = null;
    }
  });
}

// The steps that the plots are to show.
export function plottedSteps() {
  const { first, stop } = state.take.facts;
  const size = Math.min(state.zoom ? state.zoom.stop - state.zoom.start : Infinity, stop - first);
  const start = clamp(state.zoom?.start ?? first, first, stop - size);
  return { start, stop: start + size };
}

function keepInZoom(step) {
  const { start, stop } = plottedSteps();
  if (!state.zoom || (start <= step && step < stop)) return;
  const newStart = step - Math.floor((stop - start) / 4);
  update({ zoom: { start: newStart, stop: newStart + stop - start } });
  refreshPlots();
}

export function refreshPlots() {
  return ofTake("plots", async (facts, signal) => {
    const { start, stop } = plottedSteps();
    const query = { version: facts.version, firsts: state.take.clips.query.firsts };
    update({ plots: await get(`episodes/${facts.id}/plots/${start}/${stop}`, query, signal) });
  });
}

function refreshTakeFlags() {
  return ofTake("take's flags", async ({ id }, signal) => updateChanged({ flags: await get(`episodes/${id}/flags`, {}, signal) }));
}

// A take that has changed or gone is no problem, since `refreshTake` will find that out.
async function ofTake(name, job) {
  if (state.loading || !state.take) return;
  await attempt(name, (signal) =>
    job(state.take.facts, signal).catch((error) => {
      if (!error.isOutdated && !error.isGone) throw error;
    }),
  );
}
