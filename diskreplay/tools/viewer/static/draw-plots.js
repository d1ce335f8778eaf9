// Draw each field over time. The lines come from `plots`, and the values beside their names from the frame on screen.

import { $, clamp, count, element, percent, roughly, svg } from "./dom.js";
import { seek, showDimensions, toggleLine, zoom } from "./playback.js";
import { state, watch } from "./state.js";

const COLOURS = ["#3b82e6", "#e8743b", "#19a974", "#d65db1", "#c9a400", "#22b5c9", "#8f6be8", "#e5484d", "#7f8b99", "#7cb518"];
const SIDE = 1000; // of the drawing, which is stretched to fit
const MOST_DOTS = 40;

let figures = []; // the parts of each plot that change

watch(
  ({ take }) => [take?.fields],
  (fields) => {
    figures = fields ? [...fields.plots.map((plot) => numbersFigure(plot, fields.lines)), ...fields.texts.map(textFigure)] : [];
    $("#plots").replaceChildren(...figures.map(({ figure }) => figure));
  },
);

watch(
  ({ take, plots, alone }) => [take?.fields, plots, alone],
  (fields, plots) => {
    const each = plots?.bin_steps > 1 ? `, with the lowest and highest of each ${count(plots.bin_steps)}` : "";
    $("#range").textContent = plots ? `Steps ${count(plots.start)} to ${count(plots.stop - 1)}${each}` : "Reading the steps…";
    if (plots) figures.forEach((figure) => figure.draw(plots));
  },
);

watch(
  ({ frame, plots }) => [frame, plots],
  (frame, plots) => {
    for (const { name, playhead, values } of figures) {
      playhead.hidden = !plots || frame.step < plots.start || frame.step >= plots.stop;
      if (plots) playhead.style.left = percent(across(frame.step, plots));
      values.forEach((value, line) => (value.textContent = frame.clip.numbers[name].rows[frame.step - frame.clip.start][line]));
    }
  },
);

const across = (step, { start, stop }) => (step - start + 0.5) / (stop - start);
const colourOf = (line) => COLOURS[line % COLOURS.length];

// The part of a plot in which one scrubs, and zooms with Ctrl and the wheel.
function areaOf(...children) {
  const playhead = element("div", { className: "playhead" });
  const area = element("div", { className: "area" }, ...children, playhead);
  const stepAt = ({ clientX }) => {
    const { start, stop } = state.plots;
    const { left, width } = area.getBoundingClientRect();
    return clamp(Math.floor(start + ((clientX - left) / width) * (stop - start)), start, stop - 1);
  };
  area.onpointerdown = area.onpointermove = (event) => event.buttons === 1 && state.plots && seek(stepAt(event));
  area.onwheel = (event) => {
    if (!event.ctrlKey || !state.plots) return;
    event.preventDefault();
    zoom(event.deltaY < 0 ? 2 / 3 : 3 / 2, stepAt(event));
  };
  return { area, playhead };
}

function numbersFigure({ name, dimensions, discrete }, mostLines) {
  const { names, units, first } = state.frame.clip.numbers[name];
  const drawing = svg("svg", { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none" });
  const axis = element("div", { className: "axis" });
  const { area, playhead } = areaOf(drawing);
  const values = names.map(() => element("output"));
  const legend = names.map((lineName, line) => {
    const swatch = element("i");
    swatch.style.background = colourOf(line);
    const value = element("small", {}, values[line], units[line] ? ` ${units[line]}` : "");
    return element("button", { onclick: () => toggleLine(name, line) }, swatch, element("span", {}, lineName), value);
  });
  const caption = element("figcaption", {}, element("span", {}, name));
  if (dimensions > mostLines) caption.append(dimensionChooser(name, dimensions, first, mostLines));
  const chart = element("div", { className: "chart" }, axis, area);
  const figure = element("figure", {}, caption, chart, element("div", { className: "legend" }, ...legend));
  figure.style.setProperty("--name", `${Math.max(...names.map((each) => each.length))}ch`);

  function draw(plots) {
    const { lines, base } = plots.numbers[name];
    const alone = state.alone[name];
    const shown = [...lines.keys()].filter((line) => !Number.isInteger(alone) || line === alone);
    const finite = shown.flatMap((line) => [...lines[line].lows, ...(lines[line].highs ?? [])]).filter(Number.isFinite);
    const [low, high] = [Math.min(...finite), Math.max(...finite)];
    const down = (value) => (high > low ? (high / 2 - value / 2) / (high / 2 - low / 2) : 0.5); // halves cannot overflow
    axis.replaceChildren(...ticks(high > low ? [high, low] : finite.slice(0, 1), BigInt(base)).map((tick) => element("span", {}, tick)));
    drawing.replaceChildren(...shown.flatMap((line) => paths(lines[line], plots, down, discrete, colourOf(line))));
    legend.forEach((entry, line) => entry.classList.toggle("off", !shown.includes(line)));
  }
  return { name, figure, playhead, values, draw };
}

function dimensionChooser(name, dimensions, first, mostLines) {
  const onchange = () => {
    showDimensions(name, clamp(Math.floor(box.valueAsNumber) || 0, 0, dimensions - 1));
    box.blur();
  };
  const box = element("input", { type: "number", min: 0, max: dimensions - 1, step: 1, value: first, onchange, ariaLabel: `First dimension of ${name}` });
  const turn = (text, ariaLabel, to) =>
    element("button", { ariaLabel, disabled: to === null, onclick: () => showDimensions(name, to) }, text);
  return element(
    "small",
    { className: "chooser" },
    turn("‹", "Earlier dimensions", first ? Math.max(0, first - mostLines) : null),
    box,
    `to ${count(Math.min(first + mostLines, dimensions) - 1)} of ${count(dimensions)}`,
    turn("›", "Later dimensions", first + mostLines < dimensions ? first + mostLines : null),
  );
}

// They have as many digits as it takes to tell them apart.
function ticks(values, base) {
  if (base) return values.map((value) => String(base + BigInt(value)));
  let digits = 4;
  if (values.some((value) => Math.abs(value) >= 100)) digits = 6;
  while (digits < 17 && values.length > 1 && roughly(values[0], digits) === roughly(values[1], digits)) digits++;
  return values.map((value) => (Number.isSafeInteger(value) ? String(value) : roughly(value, digits)));
}

// A value that is not finite gets a mark from top to bottom. Few steps get a dot each.
function paths({ lows, highs, broken }, plots, down, discrete, colour) {
  const x = (bin) => (SIDE * across(Math.min(plots.start + (bin + 0.5) * plots.bin_steps - 0.5, plots.stop - 1), plots)).toFixed(1);
  const y = (value) => (SIDE * down(value)).toFixed(1);
  let line = "";
  let dots = "";
  lows.forEach((low, bin) => {
    if (!Number.isFinite(low)) return;
    if (!Number.isFinite(lows[bin - 1])) line += `M${x(bin)} ${y(low)}h0`;
    else line += discrete ? `H${x(bin)}V${y(low)}` : `L${x(bin)} ${y(low)}`;
    if (highs && highs[bin] !== low) line += `V${y(highs[bin])}`;
    if (lows.length <= MOST_DOTS) dots += `M${x(bin)} ${y(low)}h0`;
  });
  const marks = broken.map((bin) => `M${x(bin)} 0V${SIDE}`).join("");
  return [svg("path", { d: line, stroke: colour }), svg("path", { d: dots, stroke: colour, class: "dots" }), svg("path", { d: marks, class: "not-finite" })];
}

// Each change of a text is a button that leads to its step.
function textFigure(name) {
  const lane = element("div", { className: "lane" });
  const { area, playhead } = areaOf(lane);
  const chart = element("div", { className: "chart text" }, element("div", { className: "axis" }), area);
  const figure = element("figure", {}, element("figcaption", {}, element("span", {}, name)), chart);

  function draw(plots) {
    const changes = plots.texts[name];
    const buttons = changes.map(([step, text], number) => {
      const button = element("button", { title: `${count(step)}: ${text}`, onclick: () => seek(step) }, text);
      button.style.left = percent(across(step - 0.5, plots));
      button.style.width = percent(((changes[number + 1]?.[0] ?? plots.stop) - step) / (plots.stop - plots.start));
      return button;
    });
    lane.replaceChildren(...buttons);
  }
  return { name, figure, playhead, values: [], draw };
}
