// The loss, the learning rate and the gradient norm, with a marker at each finding.

import { axis, draw, lineOf, onClick, plain } from "glorot/charts";
import { byId, number } from "glorot/dom";
import { curve, findingsOf, labelOf } from "glorot/runs";

const CURVES = { loss: "loss", learning_rate: "learning rate", gradient_norm: "gradient norm" };
const DOMAINS = [
  [0.5, 1],
  [0.29, 0.45],
  [0, 0.24],
];
const LOG_FROM = 30; // A curve gets a logarithmic axis if it spans this factor.

export function showTimeline(view) {
  const { place, layout: xaxis } = view.stepAxis;
  const layout = { height: 380, hovermode: "closest", xaxis: { ...xaxis, anchor: "y3" } };
  const traces = Object.entries(CURVES).flatMap(([name, title], row) => {
    const suffix = row ? row + 1 : "";
    const curves = view.shown.map((run) => curve(run, name));
    const finite = curves.flatMap(({ values }) => values.filter(Number.isFinite));
    const [lowest, highest] = [Math.min(...finite), Math.max(...finite)];
    const isLog = lowest > 0 && highest > LOG_FROM * lowest;
    const label = finite.length ? title : `${title}<br>(not logged)`;
    layout[`yaxis${suffix}`] = axis({
      ...(isLog
        ? { type: "log", tickformat: "~g", dtick: Math.ceil(Math.log10(highest / lowest) / 3) }
        : { rangemode: "tozero", nticks: 4 }),
      domain: DOMAINS[row],
    });
    layout.annotations = [...(layout.annotations ?? []), rowLabel(label, DOMAINS[row])];
    return curves.flatMap((points, index) =>
      lines(points, labelOf(view.shown[index]), index, place, highest).map((trace) => ({
        ...trace,
        yaxis: `y${suffix}`,
      })),
    );
  });
  const marks = view.shown
    .flatMap((run, index) => findingsOf(run).map((finding) => ({ run, finding, ...lineOf(index) })))
    .toSorted((a, b) => a.finding.step - b.finding.step);
  layout.shapes = marks.map(({ finding, color }) => onsetLine(place(finding.step ?? 0), color));
  layout.annotations.unshift(...marks.map((mark, index) => markLabel(mark, index, place, xaxis)));
  const target = byId("curves");
  draw(target, traces, layout);
  onClick(target, (point) => view.choose({ step: point.customdata }));
  target.removeAllListeners("plotly_clickannotation");
  target.on("plotly_clickannotation", ({ index }) =>
    view.showFinding(marks[index].run, marks[index].finding),
  );
}

export function onsetLine(x, color) {
  const line = { color, dash: "dash", width: 1.5 };
  return { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line };
}

/** The curve, and a cross at its top wherever the value was NaN or inf. */
export function lines({ steps, values }, name, index, place, top) {
  const broken = steps.filter((_, n) => !Number.isFinite(values[n]));
  const trace = (at, y) => ({
    x: at.map(place),
    y,
    customdata: at,
    hoverinfo: "text",
    name,
  });
  const text = (step, value) => `${plain(name)}<br>step ${number(step)}: ${number(value)}`;
  return [
    {
      ...trace(
        steps,
        values.map((value) => (Number.isFinite(value) ? value : null)),
      ),
      mode: steps.length > 1 ? "lines" : "markers",
      line: lineOf(index),
      hovertext: steps.map((step, n) => text(step, values[n])),
    },
    {
      ...trace(
        broken,
        broken.map(() => (Number.isFinite(top) ? top : 1)),
      ),
      mode: "markers",
      marker: { symbol: "x", color: lineOf(index).color },
      hovertext: broken.map((step) => text(step, Number.POSITIVE_INFINITY)),
    },
  ];
}

function rowLabel(text, [bottom, top]) {
  const place = { xref: "paper", x: 0, xanchor: "right", xshift: -46, yref: "paper" };
  const wrapped = innerWidth < 760 ? text.replace(" ", "<br>") : text;
  return { ...place, y: (bottom + top) / 2, yanchor: "middle", text: wrapped, showarrow: false };
}

function markLabel({ finding, color }, index, place, { range }) {
  const x = place(finding.step ?? 0);
  return {
    x,
    xanchor: x > 0.75 * range[1] ? "right" : "left",
    yref: "paper",
    y: 1,
    yanchor: "bottom",
    yshift: -18 * (index % 5),
    text: `<b>${plain(finding.rule)}</b>`,
    font: { color },
    showarrow: false,
    captureevents: true,
  };
}
