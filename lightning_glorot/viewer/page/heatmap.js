// One statistic for each layer and step, with a heatmap for each run.

import { axis, draw, ink, lineOf, onClick, shortened } from "glorot/charts";
import { byId, element, fill, number, setOptions, swatch } from "glorot/dom";
import { findingsOf, indexAt, labelOf, profile } from "glorot/runs";
import { palette, scaleOf } from "glorot/scale";
import { onsetLine } from "glorot/timeline";

const ROW_HEIGHT = 16;
const MOST_LABELS = 32;
const MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export function showHeatmaps(view) {
  const about = view.data.statistics[view.statistic];
  const options = view.statistics.map((name) => [name, view.data.statistics[name].title]);
  setOptions(byId("statistic"), options, view.statistic);
  byId("about").textContent = about.about;
  showLegend(about);

  const parent = byId("heatmaps");
  while (parent.children.length > view.shown.length) parent.lastChild.remove();
  view.shown.forEach((run, index) => {
    const frame = parent.children[index] ?? parent.appendChild(newFrame());
    const [title, chart] = frame.children;
    fill(title, view.shown.length > 1 && [swatch(lineOf(index).color), labelOf(run)]);
    chart.ariaLabel = `${about.title} of ${labelOf(run)}, by layer and step. Use the arrow keys.`;
    chart.onkeydown = (event) => move(event, view, run);
    drawHeatmap(chart, view, run, lineOf(index).color);
  });
}

/** Only the frame around the chosen cell changes, which is far quicker than a new heatmap. */
export function showChosenCell(view) {
  view.shown.forEach((run, index) => {
    const chart = byId("heatmaps").children[index].lastChild;
    Plotly.relayout(chart, { shapes: shapes(view, run, lineOf(index).color) });
  });
}

function newFrame() {
  return element("div", {}, element("h3"), element("div", { tabIndex: 0, role: "application" }));
}

function showLegend({ is_share: isShare, is_relative: isRelative }) {
  const colours = palette();
  const than = isRelative ? " than the last layer's" : " than usual";
  const entries = [
    !isShare && [colours.low, `Far smaller${than}`],
    [colours.usual, "Healthy"],
    [colours.high, isShare ? "Too many" : `Far larger${than}`],
    [colours.broken, "NaN or inf"],
    [colours.missing, "Not measured"],
  ];
  const items = entries
    .filter(Boolean)
    .map(([colour, text]) => element("li", {}, swatch(colour), text));
  fill(byId("legend"), items);
}

/** A cell reaches halfway to its neighbours. */
function edgesOf(view, run) {
  const places = run.steps.map(view.stepAxis.place);
  const margin = view.stepAxis.layout.range[1] / 50;
  const middles = places.slice(1).map((place, n) => (place + places[n]) / 2);
  return [places[0] - margin, ...middles, places.at(-1) + margin];
}

function drawHeatmap(chart, view, run, colour) {
  const about = view.data.statistics[view.statistic];
  const [scale, colours, names] = [scaleOf(about), palette(), run.names[about.axis]];
  const values = run.steps.map((_, index) => profile(run, view.statistic, index));
  const positions = values.map(scale.positions);
  const grid = (cell) =>
    names.map((_, depth) => values.map((column, n) => cell(column[depth], n, depth)));
  const shared = { type: "heatmap", x: edgesOf(view, run), hoverinfo: "none", hoverongaps: true };
  const flags = grid((value) =>
    Number.isFinite(value) ? null : Number(value === Number.POSITIVE_INFINITY),
  );
  const traces = [
    {
      ...shared,
      z: grid((value, n, depth) => (Number.isFinite(value) ? positions[n][depth] : null)),
      zmin: scale.range[0],
      zmax: scale.range[1],
      colorscale: scale.stops,
      colorbar: { ...scale.ticks, thickness: 10, outlinewidth: 0, xpad: 4, ypad: 0 },
    },
    {
      ...shared,
      z: flags,
      zmin: 0,
      zmax: 1,
      colorscale: [
        [0, colours.missing],
        [1, colours.broken],
      ],
      showscale: false,
    },
  ];
  const stride = Math.ceil(names.length / MOST_LABELS);
  const labelled = [...names.keys()].filter((depth) => depth % stride === 0);
  draw(chart, traces, {
    height: 70 + Math.max(60, ROW_HEIGHT * labelled.length),
    xaxis: { ...view.stepAxis.layout, showgrid: false },
    yaxis: axis({
      range: [names.length - 0.5, -0.5],
      tickvals: labelled,
      ticktext: labelled.map((depth) => shortened(names[depth])),
      showgrid: false,
    }),
    shapes: shapes(view, run, colour),
  });
  const cellOf = ({ pointIndex: [depth, n] }) => ({ run, layer: names[depth], step: run.steps[n] });
  onClick(chart, (point) => view.choose(cellOf(point)));
  chart.removeAllListeners("plotly_hover");
  chart.on("plotly_hover", ({ points: [point] }) => {
    const [{ layer, step }, [depth, n]] = [cellOf(point), point.pointIndex];
    chart.title = `${layer} at step ${number(step)}: ${scale.text(values[n][depth] ?? Number.NaN)}`;
  });
}

function shapes(view, run, colour) {
  const lines = findingsOf(run).map(({ step }) =>
    onsetLine(view.stepAxis.place(step ?? 0), colour),
  );
  const depth = view.namesOf(run).indexOf(view.layer);
  if (run !== view.run || depth < 0) return lines;
  const [x0, x1] = edgesOf(view, run).slice(indexAt(run, view.step));
  const line = { color: ink(), width: 2 };
  return [...lines, { type: "rect", x0, x1, y0: depth - 0.5, y1: depth + 0.5, line }];
}

function move(event, view, run) {
  if (!MOVES[event.key]) return;
  event.preventDefault();
  const [right, down] = MOVES[event.key];
  const names = view.namesOf(run);
  view.choose({
    run,
    layer: names[names.indexOf(view.layer) + down] ?? view.layer,
    step: run.steps[indexAt(run, view.step) + right] ?? view.step,
  });
}
