// Draw the take that is on screen: its facts, its cameras, its text and its controls.

import { $, count, counted, element, percent, roughly, spell } from "./dom.js";
import { isSaving } from "./edits.js";
import { seek } from "./playback.js";
import { state, update, watch } from "./state.js";

const SMALL_WIDTH = 256;

watch(
  ({ take, absence }) => [take?.facts, absence],
  (facts, absence) => {
    const isNew = facts?.id !== state.shown.facts?.id || facts?.version !== state.shown.facts?.version;
    update({ shown: { facts, since: isNew ? performance.now() : state.shown.since } });
    $("#episode").hidden = !facts;
    $("#no-episode").textContent = facts ? "" : absence;
    if (!facts) return;
    const { id, position, first, stop, end, expert, info } = facts;
    const evicted = first ? [`the first ${count(first)} evicted`] : [];
    const segment = expert ? "expert" : "online";
    $("#title").textContent = `Episode ${position}`;
    $("#facts").textContent = [counted(stop - first, "step"), ...evicted, `return ${facts.return}`, end, segment, `id ${id}`].join(" · ");
    $("#info").replaceChildren(...info.map(([key, value]) => labelled(key, spell(value))));
    Object.assign($("#scrub"), { min: first, max: stop - 1, value: state.step });
  },
);

watch(
  ({ loading }) => [loading || isSaving()],
  (isBusy) => ($("#episode").ariaBusy = isBusy),
);

watch(
  ({ take }) => [take?.fields],
  (fields) => $("#cameras").replaceChildren(...(fields?.cameras ?? []).map(camera)),
);

watch(
  ({ frame, take }) => [frame, take?.facts.stop],
  (frame, stop) => {
    if (!frame) return;
    const { clip, step } = frame;
    const row = step - clip.start;
    document.querySelectorAll("#cameras canvas").forEach((canvas, number) => {
      const film = clip.films[number];
      const height = film.height / (clip.stop - clip.start);
      canvas.getContext("2d").drawImage(film, 0, row * height, film.width, height, 0, 0, canvas.width, canvas.height);
    });
    const { fps } = state.store;
    $("#clock").textContent = `${count(step)} / ${count(stop - 1)}${fps ? ` · ${(step / fps).toFixed(2)} s` : ""}`;
  },
);

watch(
  ({ frame }) => [JSON.stringify(Object.entries(frame?.clip.texts ?? {}).map(([name, texts]) => [name, texts[frame.step - frame.clip.start]]))],
  (texts) => $("#texts").replaceChildren(...JSON.parse(texts).map(([name, text]) => labelled(name, text))),
);

watch(
  ({ step, playing, speed }) => [step, playing, speed],
  (step, playing, speed) => {
    $("#scrub").value = step;
    $("#play").textContent = playing ? "Pause" : "Play";
    $("#speed").value = speed;
  },
);

watch(
  ({ flags, take }) => [flags, take?.facts],
  (flags, facts) => {
    $("#flags").replaceChildren(...flags.map(flagButton));
    $("#marks").replaceChildren(...flags.filter((flag) => flag.steps).map((flag) => mark(flag.steps, facts)));
  },
);

function camera({ name, width, height, scale: [kind], ends, unit }) {
  const canvas = element("canvas", { width, height, role: "img", ariaLabel: name });
  canvas.classList.toggle("pixels", width <= SMALL_WIDTH);
  const [low, high] = ends.map((end) => roughly(end));
  const caption = element("figcaption", {}, element("span", { title: name }, name));
  if (kind === "depth") caption.append(element("small", {}, low, element("i", { className: "depths" }), `${high} ${unit}`));
  if (kind === "labels") caption.append(element("small", {}, `labels ${low} to ${high}`));
  const figure = element("figure", {}, canvas, caption);
  figure.style.setProperty("--aspect", width / height);
  return figure;
}

// It moves the playhead to where one would trim.
function flagButton({ kind, text, steps }) {
  const onclick = () => steps && seek(kind === "idle start" ? steps[1] : steps[0]);
  return element("button", { className: "flag", onclick }, element("b", {}, kind), ` ${text}`);
}

function mark([from, to], { first, stop }) {
  const made = element("i");
  made.style.left = percent(Math.max(0, from - first) / (stop - first));
  made.style.width = percent(Math.max(0, to - Math.max(from, first)) / (stop - first));
  return made;
}

function labelled(name, value) {
  return element("span", { className: "pair" }, element("small", {}, name), element("bdi", {}, value));
}
