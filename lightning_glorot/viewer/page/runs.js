// Reads the arrays of a run. NaN means "not measured", and Infinity "NaN or inf".

const decoded = new WeakMap();

function buffer(owner, key) {
  if (!decoded.has(owner)) decoded.set(owner, {});
  const known = decoded.get(owner);
  if (!known[key]) {
    const text = atob(owner[key]);
    const bytes = new Uint8Array(text.length);
    for (let n = 0; n < text.length; n++) bytes[n] = text.charCodeAt(n);
    known[key] = bytes.buffer;
  }
  return known[key];
}

export function curve(run, name, kind = "curves") {
  const stored = run[kind][name];
  if (!Object.hasOwn(run[kind], name)) return { steps: [], values: [] };
  return {
    steps: [...new Float64Array(buffer(stored, "steps"))],
    values: [...new Float32Array(buffer(stored, "values"))],
  };
}

/** One statistic at one of the run's steps, by depth. */
export function profile(run, statistic, stepIndex) {
  if (!run.values[statistic] || stepIndex < 0) return [];
  const all = new Float32Array(buffer(run.values, statistic));
  const size = all.length / run.steps.length;
  return [...all.subarray(stepIndex * size, (stepIndex + 1) * size)];
}

/** The histograms of one layer over time. */
export function histograms(data, run, family, name) {
  const names = run.names[data.histograms[family]];
  const depth = names.indexOf(name);
  if (!run.histograms[family] || depth < 0) return [];
  const bytes = buffer(run.histograms, family);
  const view = new DataView(bytes);
  const found = run.histogramSteps.map((step, index) => {
    const start = (index * names.length + depth) * (8 + data.bins);
    const heights = [...new Uint8Array(bytes, start + 8, data.bins)];
    const [low, high] = [0, 4].map((offset) => view.getFloat32(start + offset, true));
    return { step, low, high, heights };
  });
  return found.filter(({ heights }) => heights.some(Boolean));
}

export const findingsOf = (run) => run.verdict?.findings ?? [];
export const faultsOf = (run) => findingsOf(run).filter(({ severity }) => severity !== "info");

/** The index of the first measurement at or after a step, or else of the last. */
export function indexAt(run, step) {
  const index = run.steps.findIndex((measured) => measured >= step);
  return index < 0 ? run.steps.length - 1 : index;
}

export function lastStep(run) {
  return Math.max(run.steps.at(-1) ?? 0, curve(run, "loss").steps.at(-1) ?? 0);
}

export function labelOf(run) {
  const values = Object.entries(run.result?.values ?? {});
  const short = ([key, value]) => `${key.split(".").at(-1)}=${asText(value)}`;
  return values.length ? values.map(short).join(", ") : run.name;
}

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
