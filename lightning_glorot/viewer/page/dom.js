// Builds elements. Text only ever becomes a text node, so no name can act as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  fill(made, ...children);
  return made;
}

export function fill(parent, ...children) {
  parent.replaceChildren(...children.flat().filter((child) => child || child === 0));
}

/** Options are pairs of value and label. A list that has not changed stays open under the mouse. */
export function setOptions(select, options, chosen) {
  const key = JSON.stringify(options);
  if (select.dataset.key !== key) {
    select.dataset.key = key;
    fill(
      select,
      options.map(([value, label]) => element("option", { value }, label)),
    );
  }
  select.value = chosen;
}

export function swatch(colour) {
  const made = element("span", { className: "swatch" });
  made.style.background = colour;
  return made;
}

export function number(value) {
  if (value === null || Number.isNaN(value)) return "not measured";
  if (!Number.isFinite(value)) return "NaN or inf";
  if (Number.isInteger(value) && Math.abs(value) < 1e9) return value.toLocaleString("en");
  const isPlain = Math.abs(value) >= 1e-3 && Math.abs(value) < 1e5;
  return isPlain ? String(Number(value.toPrecision(3))) : value.toExponential(1).replace(".0", "");
}

export function some(names, most) {
  const rest = names.length > most ? ` and ${number(names.length - most)} more` : "";
  return names.slice(0, most).join(", ") + rest;
}
