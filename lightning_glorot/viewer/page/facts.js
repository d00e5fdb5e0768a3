// What each run really did, as opposed to what its config says.

import { lineOf } from "glorot/charts";
import { byId, element, fill, swatch } from "glorot/dom";
import { labelOf } from "glorot/runs";

export function showFacts({ shown }) {
  const cards = shown.map((run, index) => run.facts.length > 0 && card(run, index));
  byId("facts").hidden = !cards.some(Boolean);
  fill(byId("facts"), element("h2", {}, "Facts"), cards);
}

function card(run, index) {
  const rows = run.facts.flatMap(([label, text]) => [
    element("dt", {}, label),
    element("dd", {}, text),
  ]);
  const title = element("h3", {}, swatch(lineOf(index).color), labelOf(run));
  return element("article", { className: "facts" }, title, element("dl", {}, rows));
}
