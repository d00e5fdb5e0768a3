// A small chart for each metric that the program has logged.

import { axis, draw, shortened } from "glorot/charts";
import { byId, element, fill } from "glorot/dom";
import { curve, labelOf } from "glorot/runs";
import { lines } from "glorot/timeline";

export function showMetrics({ shown }) {
  const names = [...new Set(shown.flatMap((run) => Object.keys(run.metrics)))];
  byId("metrics").hidden = !names.length;
  const tiles = byId("metric-charts");
  for (const old of tiles.children) Plotly.purge(old);
  // A chart takes its width from its cell, so all cells must be there before the first is drawn.
  fill(
    tiles,
    names.map(() => element("div")),
  );
  for (const [n, name] of names.entries()) drawMetric(tiles.children[n], name, shown);
}

function drawMetric(target, name, runs) {
  const curves = runs.map((run) => curve(run, name, "metrics"));
  const highest = Math.max(...curves.flatMap(({ values }) => values.filter(Number.isFinite)));
  const traces = curves.flatMap((points, index) =>
    lines(points, labelOf(runs[index]), index, (step) => step, highest),
  );
  draw(target, traces, {
    height: 190,
    margin: { l: 52, r: 12, t: 28, b: 40 },
    title: { text: shortened(name, 40), x: 0, xref: "paper", font: { size: 13 } },
    hovermode: "closest",
    xaxis: axis({ title: { text: "step", standoff: 4 }, rangemode: "tozero" }),
    yaxis: axis({ nticks: 5 }),
  });
}
