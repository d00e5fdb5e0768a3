// What is wrong with each run, where, since when, and what to do.

import { lineOf } from "glorot/charts";
import { byId, element, fill, number, some, swatch } from "glorot/dom";
import { faultsOf, findingsOf, labelOf, lastStep } from "glorot/runs";

const SEVERITIES = ["error", "warning", "info"];
const words = (rule) => rule.replaceAll("_", " ");

export function showVerdicts(view) {
  const sections = view.shown.map((run, index) => {
    const findings = findingsOf(run).toSorted(
      (a, b) => SEVERITIES.indexOf(a.severity) - SEVERITIES.indexOf(b.severity),
    );
    return element(
      "div",
      {},
      element("h2", {}, swatch(lineOf(index).color), `${labelOf(run)}: ${headline(run)}`),
      !faultsOf(run).length && run.verdict?.checked && healthy(run.verdict),
      findings.map((finding) => card(finding, run, () => view.showFinding(run, finding))),
      faultsOf(run).length > 0 && run.verdict.checked && coverage(run.verdict),
    );
  });
  fill(byId("verdict"), sections);
}

function headline(run) {
  const count = faultsOf(run).length;
  const steps = lastStep(run) ? `in ${number(lastStep(run) + 1)} steps` : "in the first step";
  if (count) return `${count} ${count > 1 ? "faults" : "fault"} ${steps}`;
  return run.verdict ? `no fault found ${steps}` : "no diagnosis was logged";
}

function card(finding, run, show) {
  const standing = run.verdict.standing;
  const hasCleared = finding.severity !== "info" && standing && !standing.length;
  const evidence = Object.entries(finding.values).map(
    ([name, value]) => `${words(name)} ${number(value ?? Number.POSITIVE_INFINITY)}`,
  );
  const rows = {
    What: finding.message,
    Where: finding.layers.length && element("code", {}, some(finding.layers, 3)),
    Line: finding.source && element("code", {}, finding.source),
    Evidence: evidence.join(", "),
    Hence: finding.consequences.map(({ rule }) => rule).join(", "),
    Fix: finding.remedy && fix(finding.remedy),
  };
  const title = element(
    "div",
    { className: "title" },
    element("span", { className: "severity" }, finding.severity),
    element("button", { type: "button", title: "Show this layer", onclick: show }, finding.rule),
    element("span", {}, `since step ${number(finding.step ?? 0)}`),
    hasCleared &&
      element("span", { className: "about" }, "The latest diagnosis no longer finds it."),
  );
  const list = Object.entries(rows)
    .filter(([, content]) => content)
    .flatMap(([label, content]) => [element("dt", {}, label), element("dd", {}, content)]);
  return element(
    "article",
    { className: `card ${finding.severity}` },
    title,
    element("dl", {}, list),
  );
}

function fix(remedy) {
  const code = element("code", {}, remedy);
  const button = element("button", { type: "button" }, "Copy");
  // The newer clipboard interface is missing on plain HTTP and inside a notebook's frame.
  button.onclick = () => {
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  };
  return element("div", { className: "fix" }, code, button);
}

function healthy(verdict) {
  const title = element("span", { className: "severity" }, "healthy");
  const rules = coverage(verdict);
  rules.open = true;
  return element("article", { className: "card healthy" }, title, rules);
}

function coverage({ checked, not_checked: notChecked, not_measured: notMeasured }) {
  const byReason = Map.groupBy(Object.keys(notChecked), (rule) => notChecked[rule]);
  const all = checked.length + Object.keys(notChecked).length;
  const sentences = [
    `Checked: ${checked.map(words).join(", ")}.`,
    ...[...byReason].map(
      ([why, rules]) => `Not checked, since ${why}: ${rules.map(words).join(", ")}.`,
    ),
    ...notMeasured.map((note) => `Not measured: ${note}.`),
  ];
  return element(
    "details",
    {},
    element("summary", {}, `${checked.length} of ${all} rules were applied.`),
    sentences.map((sentence) => element("p", { className: "about" }, sentence)),
  );
}
