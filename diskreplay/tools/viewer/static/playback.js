// Play, scrub and zoom the take that is on screen.

import { clamp } from "./dom.js";
import { state, update, watch } from "./state.js";
import { plottedSteps, refreshPlots, reopen, showStep } from "./take.js";

const SPEEDS = [0.1, 0.25, 0.5, 1, 2, 4, 8];
const USUAL_FPS = 30;
const LONGEST_TICK_S = 0.25; // after a longer wait, as in a hidden tab, playback goes on from where it was
const FEWEST_STEPS = 8;

const isReady = () => state.take && !state.loading;

export function seek(step) {
  update({ playing: false });
  showStep(step);
}

export function togglePlaying() {
  if (!isReady()) return;
  const { first, stop, end } = state.take.facts;
  if (!state.playing && state.step === stop - 1 && end !== "open") showStep(first);
  update({ playing: !state.playing });
}

export function changeSpeed(notches) {
  update({ speed: SPEEDS[clamp(SPEEDS.indexOf(state.speed) + notches, 0, SPEEDS.length - 1)] });
}

// Show so many times as many steps in the plots, around one that stays where it is.
export function zoom(factor, around = state.step) {
  if (!isReady()) return;
  const { start, stop } = plottedSteps();
  const size = Math.max(FEWEST_STEPS, Math.round((stop - start) * factor));
  const newStart = around - Math.min(size - 1, Math.round(((around - start) * size) / (stop - start)));
  const isAll = size >= state.take.facts.stop - state.take.facts.first;
  update({ zoom: isAll ? null : { start: newStart, stop: newStart + size } });
  refreshPlots();
}

export function showDimensions(field, first) {
  update({ firsts: { ...state.firsts, [field]: first }, alone: { ...state.alone, [field]: null } });
  if (isReady()) reopen();
}

export function toggleLine(field, line) {
  update({ alone: { ...state.alone, [field]: state.alone[field] === line ? null : line } });
}

let frameRequest = 0;

// `due` counts the steps that playback owes, including a part of one. It waits while a step is on its way.
function tick(before, due) {
  frameRequest = requestAnimationFrame((now) => {
    if (state.playing && state.frame.step === state.step) {
      const { stop, end } = state.take.facts;
      due += clamp((now - before) / 1000, 0, LONGEST_TICK_S) * (state.store.fps ?? USUAL_FPS) * state.speed;
      if (state.step === stop - 1 && end !== "open") update({ playing: false });
      else if (due >= 1) showStep(state.step + Math.floor(due));
    }
    tick(now, due % 1);
  });
}

watch(
  ({ playing }) => [playing],
  (playing) => {
    cancelAnimationFrame(frameRequest);
    if (playing) tick(performance.now(), 0);
  },
);
