// The colours of a statistic. They depend on no run, so all heatmaps share them.

import { isDark } from "glorot/charts";
import { number } from "glorot/dom";

const DECADES = 3; // The colour is at its strongest this far outside the usual range.

export function palette() {
  return isDark()
    ? {
        low: "#58a9f5",
        high: "#ff8a33",
        usual: "#3c4652",
        nearLow: "#35577d",
        nearHigh: "#7a5236",
        broken: "#ffffff",
        missing: "#000000",
      }
    : {
        low: "#1464b4",
        high: "#d55e00",
        usual: "#f0f1ec",
        nearLow: "#c3dcf2",
        nearHigh: "#f8d9bd",
        broken: "#000000",
        missing: "#9aa0a8",
      };
}

export function scaleOf({ usual: [low, high], is_share: isShare, is_relative: isRelative }) {
  const colours = palette();
  if (isShare) {
    return {
      positions: (values) => values,
      distance: (values) => Math.max(0, ...values.map((value) => (value - high) / (1 - high) || 0)),
      range: [0, 1],
      stops: [
        [0, colours.usual],
        [high, colours.nearHigh],
        [1, colours.high],
      ],
      ticks: { tickvals: [0, 0.5, 1], ticktext: ["0%", "50%", "100%"] },
      text: (value) => (Number.isFinite(value) ? `${number(100 * value)}%` : number(value)),
    };
  }
  const [from, to] = [Math.log10(low), Math.log10(high)];
  const range = [from - DECADES, to + DECADES];
  const stop = (position, colour) => [(position - range[0]) / (range[1] - range[0]), colour];
  const ticks = [range[0], from, to, range[1]];
  return {
    positions(values) {
      const unit = (isRelative && values.findLast((v) => v > 0 && Number.isFinite(v))) || 1;
      return values.map((value) => Math.max(Math.log10(value / unit), range[0]));
    },
    /** How far the worst value is outside the usual range, where 1 is the strongest colour. */
    distance(values) {
      const outside = this.positions(values).map((at) => Math.max(from - at, at - to) || 0);
      return Math.max(0, ...outside) / DECADES;
    },
    range,
    stops: [
      stop(range[0], colours.low),
      stop(from, colours.nearLow),
      stop(from + 0.3, colours.usual),
      stop(to - 0.3, colours.usual),
      stop(to, colours.nearHigh),
      stop(range[1], colours.high),
    ],
    ticks: {
      tickvals: ticks,
      ticktext: ticks.map(
        (power) => number(Number((10 ** power).toPrecision(1))) + (isRelative ? "×" : ""),
      ),
    },
    text: number,
  };
}
