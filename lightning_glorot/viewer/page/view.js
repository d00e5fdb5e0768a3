// What the reader has chosen to look at. It outlives new data from a live run.

import { stepAxis } from "glorot/charts";
import { showComparison } from "glorot/comparison";
import { showDetails } from "glorot/details";
import { byId, element, fill } from "glorot/dom";
import { showFacts } from "glorot/facts";
import { showChosenCell, showHeatmaps } from "glorot/heatmap";
import { showMetrics } from "glorot/metrics";
import { faultsOf, indexAt, labelOf, profile } from "glorot/runs";
import { scaleOf } from "glorot/scale";
import { showTimeline } from "glorot/timeline";
import { showVerdicts } from "glorot/verdict";

const SHOWN_AT_FIRST = 4;

export class View {
  shown = [];

  load(data) {
    const names = this.shown.map(({ name }) => name);
    const isFirst = !this.data;
    this.data = data;
    this.shown = data.runs.filter(({ name }) => this.hasChosenRuns && names.includes(name));
    if (!this.shown.length) this.shown = mostTelling(data.runs);
    this.run = this.shown.find(({ name }) => name === this.run?.name);
    const run = this.shown.find((candidate) => faultsOf(candidate).length);
    if (isFirst && run) Object.assign(this, this.placeOf(run, faultsOf(run)[0]));
    this.draw();
  }

  get statistics() {
    return Object.keys(this.data.statistics).filter((name) =>
      this.shown.some((run) => run.values[name]),
    );
  }

  namesOf(run) {
    return run.names[this.data.statistics[this.statistic].axis];
  }

  draw() {
    if (!this.statistics.includes(this.statistic)) this.statistic = this.statistics[0];
    this.stepAxis = stepAxis(this.shown, byId("stretch").checked);
    byId("timeline").hidden = false;
    byId("layers").hidden = byId("details").hidden = !this.statistic;
    byId("comparison").hidden = this.data.runs.length < 2;
    showVerdicts(this);
    showTimeline(this);
    showMetrics(this);
    showFacts(this);
    if (this.statistic) {
      this.settle();
      showHeatmaps(this);
      showDetails(this);
    }
    showComparison(this);
    const notes = this.shown.flatMap((run) => run.notes.map((note) => `${labelOf(run)}: ${note}`));
    fill(
      byId("notes"),
      notes.map((note) => element("p", {}, note)),
    );
  }

  /** Takes any of `run`, `layer`, `step` and `statistic`. */
  choose(choice) {
    const isNewStatistic = choice.statistic && choice.statistic !== this.statistic;
    Object.assign(this, choice);
    if (!this.statistic) return;
    this.settle();
    if (isNewStatistic) showHeatmaps(this);
    else showChosenCell(this);
    showDetails(this);
  }

  show(choice) {
    this.choose(choice);
    byId("details").scrollIntoView({ block: "nearest" });
    byId("layer").focus({ preventScroll: true });
  }

  showFinding(run, finding) {
    this.show(this.placeOf(run, finding));
  }

  toggle(run) {
    const isShown = (other) => this.shown.includes(other) !== (other === run);
    this.shown = this.data.runs.filter(isShown);
    this.hasChosenRuns = true;
    this.draw();
  }

  /** Of the statistics that have the finding's layer, the one that is least healthy at its step. */
  placeOf(run, { layers, step }) {
    const at = indexAt(run, step ?? 0);
    const [best] = Object.keys(run.values)
      .map((statistic) => {
        const about = this.data.statistics[statistic];
        const layer = layerNamed(run.names[about.axis], layers);
        const distance = scaleOf(about).distance(profile(run, statistic, at));
        return { statistic, layer, rank: (layer === undefined ? 0 : 2) + Math.min(distance, 1) };
      })
      .toSorted((a, b) => b.rank - a.rank);
    return { run, step: step ?? 0, layer: best?.layer, statistic: best?.statistic };
  }

  /** Fall back to what exists. */
  settle() {
    if (!this.shown.includes(this.run)) this.run = this.shown[0];
    const names = this.namesOf(this.run);
    this.layer = layerNamed(names, [this.layer ?? ""]) ?? names[0];
    this.step = this.run.steps[indexAt(this.run, this.step ?? 0)];
  }
}

/** A finding may name a module, whose layers and parameters have longer names. */
function layerNamed(names, wanted) {
  const isPart = (name, whole) => name.startsWith(`${whole}.`) || name.startsWith(`${whole}:`);
  const found = wanted
    .slice(0, 5)
    .map(
      (whole) => names.find((name) => name === whole) ?? names.find((name) => isPart(name, whole)),
    );
  return found.find((name) => name !== undefined);
}

/** All of a few runs. Of many, the last one with a fault and the last one without. */
function mostTelling(runs) {
  if (runs.length <= SHOWN_AT_FIRST) return runs;
  const chosen = [true, false].map((wanted) =>
    runs.findLast((run) => faultsOf(run).length > 0 === wanted),
  );
  return runs.filter((run) => chosen.includes(run));
}
