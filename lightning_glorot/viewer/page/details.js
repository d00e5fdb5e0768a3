// The chosen layer's histograms over time, and all layers at the chosen step.

import { axis, draw, ink, lineOf, margins, onClick, plain, shortened } from "glorot/charts";
import { byId, element, number, setOptions } from "glorot/dom";
import { histograms, indexAt, labelOf, profile } from "glorot/runs";
import { scaleOf } from "glorot/scale";

const TITLES = {
  activations: "Activations",
  backprop_gradients: "Back-propagated gradients",
  weights: "Weights",
  weight_gradients: "Weight gradients",
};
const OVERLAP = 2.2; // A histogram is as tall as this many rows.
const MOST_LABELS = 16;

export function showDetails(view) {
  const { run, data } = view;
  setOptions(
    byId("run"),
    view.shown.map((other) => [other.name, labelOf(other)]),
    run.name,
  );
  setOptions(
    byId("layer"),
    view.namesOf(run).map((name) => [name, name]),
    view.layer,
  );
  setOptions(
    byId("step"),
    run.steps.map((step) => [step, number(step)]),
    view.step,
  );

  const kind = data.statistics[view.statistic].axis;
  const families = Object.keys(data.histograms).filter((name) => data.histograms[name] === kind);
  const parent = byId("histograms");
  families.forEach((family, index) => {
    const chart = parent.children[index] ?? parent.appendChild(element("div"));
    drawHistograms(chart, view, family);
  });
  drawProfile(view);
}

const heading = (text) => ({ text, x: 0, xref: "paper", xanchor: "left", font: { size: 14 } });

function drawHistograms(chart, view, family) {
  const found = histograms(view.data, view.run, family, view.layer);
  const { color } = lineOf(view.shown.indexOf(view.run));
  const chosen = found.find(({ step }) => step >= view.step) ?? found.at(-1);
  const traces = found.map((histogram, row) => {
    const { low, high, heights } = histogram;
    const centres = heights.map((_, bin) => low + ((bin + 0.5) * (high - low)) / heights.length);
    return {
      x: [low, ...centres, high],
      y: [0, ...heights, 0].map((height) => (OVERLAP * height) / 255 - row),
      mode: "lines",
      fill: "toself",
      fillcolor: `${color}${histogram === chosen ? "cc" : "38"}`,
      line: { color: histogram === chosen ? ink() : color, width: 1 },
      hoverinfo: "text",
      text: `step ${number(histogram.step)}: from ${number(low)} to ${number(high)}`,
    };
  });
  const state = found.length ? "over time" : "were not measured";
  draw(chart, traces, {
    title: heading(`${TITLES[family]} of ${shortened(view.layer ?? "", 22)} ${state}`),
    height: 340,
    margin: { l: 64, r: 16, t: 40, b: 30 },
    xaxis: axis({ visible: found.length > 0 }),
    yaxis: axis({
      title: { text: "step" },
      tickvals: found.map((_, row) => -row),
      ticktext: found.map(({ step }) => number(step)),
      visible: found.length > 0,
    }),
  });
}

function drawProfile(view) {
  const about = view.data.statistics[view.statistic];
  const { text } = scaleOf(about);
  const traces = view.shown.map((run, index) => {
    const at = indexAt(run, view.step);
    const [values, names] = [profile(run, view.statistic, at), view.namesOf(run)];
    const name = `${plain(labelOf(run))}, step ${number(run.steps[at] ?? 0)}`;
    return {
      name,
      y: values.map((value) => (Number.isFinite(value) ? value : null)),
      mode: values.length > 100 ? "lines" : "lines+markers",
      line: lineOf(index),
      hoverinfo: "text",
      text: values.map((value, depth) => `${name}<br>${plain(names[depth])}: ${text(value)}`),
    };
  });
  const names = view.namesOf(view.run);
  const stride = Math.ceil(names.length / (innerWidth < 760 ? MOST_LABELS / 2 : MOST_LABELS));
  const labelled = [...names.keys()].filter((depth) => depth % stride === 0);
  const [x, chart] = [names.indexOf(view.layer), byId("profile")];
  const line = { color: ink(), width: 1, dash: "dot" };
  draw(chart, traces, {
    title: { ...heading(`${about.title} by depth, from input to output`), y: 0.97 },
    height: 340,
    margin: { ...margins(), l: 64, t: 64 },
    showlegend: true,
    xaxis: axis({
      tickvals: labelled,
      ticktext: labelled.map((depth) => shortened(names[depth])),
      automargin: true,
    }),
    yaxis: axis(
      about.is_share
        ? { range: [-0.03, 1.03], tickformat: ".0%" }
        : { type: "log", tickformat: "~g" },
    ),
    shapes: [{ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line }],
  });
  onClick(chart, ({ curveNumber, pointIndex }) => {
    const run = view.shown[curveNumber];
    view.choose({ run, layer: view.namesOf(run)[pointIndex] });
  });
}
