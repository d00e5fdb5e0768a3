// How runs differ: in their settings, in where they part, and in their results.

import { MOST_SHOWN } from "glorot/charts";
import { byId, element, fill, number } from "glorot/dom";
import { asText, curve, faultsOf, labelOf, profile } from "glorot/runs";
import { scaleOf } from "glorot/scale";

// Two runs have parted once a layer differs by this factor, or a share by this much.
const FACTOR = 2;
const SHARE = 0.2;
const LAST_LOSSES = 20;
const order = { column: null, isDescending: false };

export function showComparison(view) {
  const [first, ...others] = view.shown;
  fill(
    byId("comparison"),
    element("h2", {}, "Comparison"),
    others.map((other) => parting(view, first, other)),
    others.length > 0 && settings(view.shown),
    element("h3", {}, "All runs"),
    element(
      "p",
      { className: "about" },
      `Tick up to ${MOST_SHOWN} runs to show them above. Click a heading to sort.`,
    ),
    runTable(view),
  );
}

/** At the first step at which they differ clearly: the layer and statistic that differ most. */
function firstDifference(data, a, b) {
  const compared = Object.entries(data.statistics).filter(([, { axis }]) => axis === "layers");
  const depthsInB = new Map(b.names.layers.map((name, depth) => [name, depth]));
  for (const [index, step] of a.steps.entries()) {
    let most = { size: 1 };
    for (const [statistic, about] of compared) {
      const theirs = profile(b, statistic, b.steps.indexOf(step));
      profile(a, statistic, index).forEach((x, depth) => {
        const [layer, y] = [a.names.layers[depth], theirs[depthsInB.get(a.names.layers[depth])]];
        const size = about.is_share
          ? Math.abs(x - y) / SHARE
          : Math.abs(Math.log(x / y) / Math.log(FACTOR));
        if (size > most.size) most = { size, step, layer, statistic, x, y };
      });
    }
    if (most.layer !== undefined) return most;
  }
  return null;
}

function parting(view, a, b) {
  const pair = `${labelOf(a)} and ${labelOf(b)}`;
  const found = firstDifference(view.data, a, b);
  if (!found) {
    const canCompare = a.names.layers.some((name) => b.names.layers.includes(name));
    const result = canCompare
      ? `differ by less than a factor of ${FACTOR} at the steps that they share`
      : "have no layer in common";
    return element("p", {}, `${pair} ${result}.`);
  }
  const { step, layer, statistic, x, y } = found;
  const about = view.data.statistics[statistic];
  const { text } = scaleOf(about);
  const show = () => view.show({ run: b, layer, step, statistic });
  return element(
    "p",
    {},
    `${pair} part at step ${number(step)}, most of all in `,
    element("button", { type: "button", onclick: show }, layer),
    `. ${about.title}: ${text(x)} against ${text(y)}.`,
  );
}

function settings(runs) {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const rows = keys
    .map((key) => [key, ...runs.map((run) => run.settings[key] ?? "–")])
    .filter(([, ...values]) => new Set(values).size > 1);
  if (!rows.length) return element("p", {}, "Their recorded settings are the same.");
  return table(
    ["setting", ...runs.map(labelOf)].map((text) => element("th", {}, text)),
    rows,
  );
}

function table(headings, rows) {
  const body = rows.map((cells) =>
    element(
      "tr",
      {},
      cells.map((cell) => element("td", {}, cell)),
    ),
  );
  const made = element(
    "table",
    {},
    element("thead", {}, element("tr", {}, headings)),
    element("tbody", {}, body),
  );
  return element("div", { className: "scroll" }, made);
}

function summaryOf(run) {
  const losses = curve(run, "loss").values.slice(-LAST_LOSSES);
  const [fault] = faultsOf(run);
  const { values, metrics, status } = run.result ?? {};
  return {
    ...(run.result ? { ...values, status, ...metrics } : { run: run.name }),
    "last loss": losses.length ? losses.reduce((a, b) => a + b) / losses.length : null,
    "first finding": fault
      ? `${fault.rule} at step ${number(fault.step ?? 0)}`
      : run.verdict && "none",
  };
}

function runTable(view) {
  const rows = view.data.runs.map((run) => ({ run, cells: summaryOf(run) }));
  const columns = [...new Set(rows.flatMap(({ cells }) => Object.keys(cells)))];
  if (order.column) rows.sort((a, b) => compare(a.cells[order.column], b.cells[order.column]));
  const text = (value) => (typeof value === "number" ? number(value) : asText(value ?? "–"));
  return table(
    [
      element("th", {}, "shown"),
      ...columns.map((column, index) => sortingHeading(view, column, index)),
    ],
    rows.map(({ run, cells }) => [
      checkbox(view, run),
      ...columns.map((column) => text(cells[column])),
    ]),
  );
}

/** What is missing comes last in either direction. */
function compare(a, b) {
  if (a == null || b == null) return (a == null) - (b == null);
  const areNumbers = typeof a === "number" && typeof b === "number";
  const sign = areNumbers ? a - b : asText(a).localeCompare(asText(b), "en", { numeric: true });
  return order.isDescending ? -sign : sign;
}

function sortingHeading(view, column, index) {
  const id = `sort-${index}`;
  const onclick = () => {
    order.isDescending = order.column === column && !order.isDescending;
    order.column = column;
    showComparison(view);
    byId(id).focus();
  };
  const direction = order.isDescending ? "descending" : "ascending";
  const ariaSort = order.column === column ? direction : "none";
  return element("th", { ariaSort }, element("button", { type: "button", id, onclick }, column));
}

function checkbox(view, run) {
  const checked = view.shown.includes(run);
  const id = `show-${view.data.runs.indexOf(run)}`;
  const onchange = () => {
    view.toggle(run);
    byId(id).focus();
  };
  const disabled = view.shown.length === (checked ? 1 : MOST_SHOWN);
  const ariaLabel = `Show ${labelOf(run)}`;
  return element("input", { type: "checkbox", id, checked, disabled, onchange, ariaLabel });
}
