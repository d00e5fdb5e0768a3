// How runs differ: in their settings, in where they part, and in their results.

import { MOST_SHOWN } from "glorot/charts";
import { byId, element, fill, number } from "glorot/dom";
import { asText, curve, faultsOf, labelOf } from "glorot/runs";

const LAST_LOSSES = 20;
const order = { column: null, isDescending: false };

export function showComparison(view) {
  const [first, ...others] = view.shown;
  fill(
    byId("comparison"),
    element("h2", {}, "Comparison"),
    others.map((other) => parting(view, first, other)),
    element("h3", {}, "All runs"),
    element(
      "p",
      { className: "about" },
      `Tick up to ${MOST_SHOWN} runs to show them above. Click a heading to sort.`,
    ),
    runTable(view),
  );
}

/** What `glorot compare` says of two runs, the earlier one first. */
function parting(view, ...pair) {
  const indices = pair.map((run) => view.data.runs.indexOf(run)).toSorted((a, b) => a - b);
  const [a, b] = indices.map((index) => view.data.runs[index]);
  const title = element("h3", {}, `${labelOf(a)} → ${labelOf(b)}`);
  const found = view.data.comparisons[indices.join(" ")];
  if (!found) {
    const advice = "There are too many runs to compare them all. Use glorot compare for these two.";
    return element("div", {}, title, element("p", {}, advice));
  }
  const onclick = () => view.showFinding(b, { ...found, rule: "", values: {} });
  const rows = found.rows.flatMap(([label, text]) => [
    element("dt", {}, label),
    element("dd", {}, label === "at" ? element("button", { type: "button", onclick }, text) : text),
  ]);
  return element("div", {}, title, element("p", {}, found.headline), element("dl", {}, rows));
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
