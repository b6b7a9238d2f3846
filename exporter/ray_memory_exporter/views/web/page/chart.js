// A scope's memory over time, stacked by group under the kill line; and sparklines.

import { html, muted, svg, wrappable } from "./dom.js";
import * as format from "./format.js";

const COLOURS = 7;
const MARGIN = { left: 58, right: 6, top: 20, bottom: 22 };
const TIME_STEPS = [5, 10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 43200];
const SPARKLINE_SECONDS = 600;
const AHEAD_SECONDS = 12 * 3600; // The chart leaves room for an end that is nearer than this.
const coloursByScope = new Map();

const path = (pairs) => `M${pairs.map(([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`).join("L")}`;

/** A group keeps its colour for as long as it is in the chart. */
function colours(scope, keys) {
  const before = coloursByScope.get(scope) ?? [];
  const slots = Array.from({ length: COLOURS }, (_, i) => keys.find((key) => key === before[i]));
  for (const key of keys) if (!slots.includes(key)) slots[slots.indexOf(undefined)] = key;
  coloursByScope.set(scope, slots);
  return (key) => `colour-${slots.indexOf(key)}`;
}

const swing = (layer) => layer.peak - Math.min(...layer.values);

/** Bottom first. What moves lies on top, so that it does not tilt the layers that are steady. */
function layers(report, scope, first) {
  const values = (row) =>
    report.history_times.map((_, i) => row.history_bytes[i] ?? 0).slice(first);
  const blamed = scope.grower && format.groupKey(scope.grower);
  const all = report.groups
    .filter((row) => row.scope === scope.scope)
    .map((row) => ({ row, key: format.groupKey(row), values: values(row) }))
    .map((layer) => ({ ...layer, peak: Math.max(...layer.values), isBlamed: layer.key === blamed }))
    .filter((layer) => layer.peak > 0)
    .sort((a, b) => b.isBlamed - a.isBlamed || b.peak - a.peak);
  const grey = all.filter((layer) => layer.row.role === "unattributed");
  const named = all.filter((layer) => !grey.includes(layer)).slice(0, COLOURS);
  const colourOf = colours(
    scope.scope,
    named.map((layer) => layer.key),
  );
  const shown = [
    ...grey.map((layer) => ({ ...layer, colour: "colour-unattributed" })),
    ...named.map((layer) => ({ ...layer, colour: colourOf(layer.key) })),
  ].sort((a, b) => a.isBlamed - b.isBlamed || swing(a) - swing(b));
  const others = all.filter((layer) => !grey.includes(layer) && !named.includes(layer));
  const rest = values(scope).map((_, i) => format.sum(others.map((layer) => layer.values[i])));
  const hasRest = Math.max(...rest) > 2 ** 20;
  return hasRest ? [{ values: rest, colour: "colour-rest" }, ...shown] : shown;
}

function axes({ x, y, width, start, end, top }) {
  const step = 2 ** Math.ceil(Math.log2(top / 5));
  const sizes = Array.from({ length: Math.floor(top / step) + 1 }, (_, i) => i * step);
  const gap = TIME_STEPS.find((each) => (end - start) / each < width / 110) ?? TIME_STEPS.at(-1);
  const times = [];
  for (let time = Math.ceil(start / gap) * gap; x(time) < width - 28; time += gap) times.push(time);
  return [
    sizes.map((bytes) => [
      svg("path", {
        class: "grid",
        d: path([
          [x(start), y(bytes)],
          [x(end), y(bytes)],
        ]),
      }),
      svg(
        "text",
        { class: "end", x: x(start) - 8, y: y(bytes) + 4 },
        format.size(bytes).replace(/\.0+\b/, ""),
      ),
    ]),
    times.map((time) =>
      svg("text", { class: "middle", x: x(time), y: y(0) + 17 }, format.clock(time, gap < 60)),
    ),
  ];
}

/**
 * Groups peak at different moments, so their peaks are shrunk to fit under the scope's own. That
 * is a line, since it also holds what no group shows: brief peaks, and groups that have ended.
 */
function areas(stack, times, totals, { x, y }) {
  const fit = times.map((_, i) =>
    Math.min(1, totals[i] / format.sum(stack.map((layer) => layer.values[i])) || 0),
  );
  let floor = times.map(() => 0);
  const bands = stack.map((layer) => {
    const below = times.map((time, i) => [x(time), y(floor[i])]).reverse();
    floor = floor.map((bytes, i) => bytes + fit[i] * layer.values[i]);
    const above = times.map((time, i) => [x(time), y(floor[i])]);
    return svg("path", { class: `area ${layer.colour}`, d: `${path([...above, ...below])}Z` });
  });
  const line = times.map((time, i) => [x(time), y(totals[i] ?? 0)]);
  return [bands, svg("path", { class: "total", d: path(line) })];
}

function marks(report, scope, { x, y, start, now, end, top }) {
  const threshold = scope.kill_threshold_bytes;
  // Under a phase's warning it is the peaks that climb to the threshold.
  const phase = format.warnedPhase(scope);
  const used = phase ? threshold - Math.max(0, phase.spare_bytes) : scope.used_bytes;
  const left = scope.exhaustion?.seconds_left ?? 0;
  const ahead = Math.min(end - now, left);
  const kills = report.events.filter(
    (e) => e.scope === scope.scope && e.cause === "host_memory" && e.time >= start,
  );
  return [
    svg("path", {
      class: "kill",
      d: path([
        [x(start), y(threshold)],
        [x(end), y(threshold)],
      ]),
    }),
    svg(
      "text",
      { class: "kill", x: x(start) + 2, y: y(threshold) - 6 },
      `kill threshold ${format.size(threshold)}`,
    ),
    ahead > 0 &&
      svg("path", {
        class: "ahead",
        d: path([
          [x(now), y(used)],
          [x(now + ahead), y(used + ((threshold - used) * ahead) / left)],
        ]),
      }),
    kills.map((kill) =>
      svg(
        "path",
        {
          class: "death",
          d: path([
            [x(kill.time), y(0)],
            [x(kill.time), y(top)],
          ]),
        },
        svg("title", {}, `${kill.summary} at ${format.clock(kill.time)}`),
      ),
    ),
  ];
}

function legend(report, scope, stack, index, heading, totals) {
  const clusterOf = format.clusterNames(report);
  const entries = stack.map(({ row, colour, values, isBlamed }) => {
    const rate = row?.growth_bytes_per_second;
    const name = row ? format.groupName(row) : "all others";
    return html(
      "li",
      { class: isBlamed ? "blamed" : null },
      html("i", { class: `swatch ${colour}` }),
      html(
        "span",
        {},
        wrappable(name),
        " ",
        row && muted(row.processes > 1 && `×${format.count(row.processes)} `, clusterOf(row)),
      ),
      html("span", { class: "rate" }, rate && format.growth(rate)),
      html(
        "span",
        { class: "number" },
        format.size(index < 0 ? (row?.memory_bytes ?? values.at(-1)) : values[index]),
      ),
    );
  });
  const total = html(
    "li",
    { class: "total" },
    html("i", {}),
    html("span", {}, "in all"),
    html("span", {}),
    html("span", { class: "number" }, format.size(index < 0 ? scope.used_bytes : totals[index])),
  );
  return html(
    "div",
    { class: "legend" },
    html("h3", {}, heading),
    html("ul", {}, total, entries.reverse()),
  );
}

/** `pointer` is the x of the mouse or finger in the chart, if any; the legend follows it. */
export function chart(report, scope, { width, seconds, pointer }) {
  const now = report.history_times.at(-1) ?? report.time;
  const first = Math.max(
    0,
    report.history_times.findIndex((time) => time >= now - seconds),
  );
  const times = report.history_times.slice(first);
  const stack = layers(report, scope, first);
  const start = Math.min(times[0] ?? now, now - 10);
  const left = scope.exhaustion?.seconds_left ?? Infinity;
  const end = left < AHEAD_SECONDS ? now + Math.min(1.1 * left, (now - start) / 2) : now;
  const totals = scope.history_bytes.slice(first);
  const top = Math.max(scope.kill_threshold_bytes, ...totals, 1024);
  const height = width < 500 ? 190 : 250;
  const [across, up] = [width - MARGIN.left - MARGIN.right, height - MARGIN.top - MARGIN.bottom];
  const x = (time) => MARGIN.left + (across * (time - start)) / (end - start);
  const y = (bytes) => MARGIN.top + up * (1 - bytes / top);
  const frame = { x, y, width, start, now, end, top };
  const distances = times.map((time) => Math.abs(x(time) - pointer));
  const index = pointer == null ? -1 : distances.indexOf(Math.min(...distances));
  const heading = index < 0 ? "Now" : `Peaks at ${format.clock(times[index])}`;
  const about = `Memory of ${format.scopeName(scope)} by group, over time`;
  return html(
    "div",
    { class: "figure" },
    svg(
      "svg",
      { class: "chart", "data-scope": scope.scope, height, role: "img", "aria-label": about },
      axes(frame),
      times.length > 1 && areas(stack, times, totals, frame),
      marks(report, scope, frame),
      index >= 0 &&
        svg("path", {
          class: "cursor",
          d: path([
            [x(times[index]), y(0)],
            [x(times[index]), y(top)],
          ]),
        }),
    ),
    legend(report, scope, stack, index, heading, totals),
  );
}

/** Scaled to at least a tenth of the value, and to `least`, so that noise looks flat. */
export function sparkline(report, values, isRising, seconds = SPARKLINE_SECONDS, least = 2 ** 22) {
  const now = report.history_times.at(-1);
  const series = report.history_times
    .map((time, index) => [time, values[index]])
    .filter(([time, value]) => time >= now - seconds && value != null);
  if (series.length < 2) return null;
  const start = report.history_times.find((time) => time >= now - seconds);
  const sizes = series.map(([, value]) => value);
  const [low, high] = [Math.min(...sizes), Math.max(...sizes)];
  const range = Math.max(high - low, high / 10, least);
  const pairs = series.map(([time, value]) => [
    1 + (118 * (time - start)) / (now - start || 1),
    12 - (21 * (value - (low + high) / 2)) / range,
  ]);
  return svg(
    "svg",
    { class: isRising ? "spark rising" : "spark", viewBox: "0 0 120 24", "aria-hidden": "true" },
    svg("title", {}, `Peaks of the last ${format.duration(now - start)}`),
    svg("path", { d: path(pairs) }),
  );
}
