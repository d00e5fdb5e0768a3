// Starts the page, from the data inside it or from TensorBoard's server.

import { isDark } from "glorot/charts";
import { byId } from "glorot/dom";
import { View } from "glorot/view";

const SECONDS_BETWEEN_POLLS = 5;
const view = new View();
const redraw = () => view.data && view.draw();

function show(data) {
  const problem = data.error ?? (data.runs.length ? "" : "No monitor has logged a run here yet.");
  byId("message").textContent = problem;
  if (!problem) view.load(data);
  document.body.dataset.ready = "true";
}

async function follow(shownVersion) {
  let version = shownVersion;
  try {
    version = await (await fetch("version")).text();
    if (version !== shownVersion) show(await (await fetch("data")).json());
  } catch (error) {
    byId("message").textContent =
      `The page cannot get its data (${error.message}), and keeps trying.`;
    version = undefined;
  }
  setTimeout(follow, 1000 * SECONDS_BETWEEN_POLLS, version);
}

byId("theme").onclick = () => {
  document.documentElement.dataset.theme = isDark() ? "light" : "dark";
  redraw();
};
byId("stretch").onchange = redraw;
byId("statistic").onchange = ({ target }) => view.choose({ statistic: target.value });
byId("layer").onchange = ({ target }) => view.choose({ layer: target.value });
byId("step").onchange = ({ target }) => view.choose({ step: Number(target.value) });
byId("run").onchange = ({ target }) => view.choose({ run: view.shown[target.selectedIndex] });
matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
matchMedia("(max-width: 759px)").onchange = redraw;

const embedded = JSON.parse(byId("data").textContent);
if (embedded) show(embedded);
else follow();
