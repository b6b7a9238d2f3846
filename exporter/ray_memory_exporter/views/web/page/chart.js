// Memory over time, stacked by group under the kill line; and sparklines.

import { html, muted, svg, wrappable } from "./dom.js";
import * as format from "./format.js";

const COLOURS = 7;
const MARGIN = { left: 58, right: 6, top: 20, bottom: 22 };
const DAY = 86400;
const TIME_STEPS = [5, 10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 43200, DAY];
const SPARKLINE_SECONDS = 600;
const AHEAD_SECONDS = 12 * 3600; // The chart leaves room for an end that is nearer than this.
const MARK_CLASSES = { warning: "warned", restart: "restart", kill: "death" };
const coloursByChart = new Map();

const path = (pairs) => `M${pairs.map(([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`).join("L")}`;

const line = (name, from, to, ...children) =>
  svg("path", { class: name, d: path([from, to]) }, children);

/** A group keeps its colour for as long as it is in the chart. */
function colours(id, keys) {
  const before = coloursByChart.get(id) ?? [];
  const slots = Array.from({ length: COLOURS }, (_, i) => keys.find((key) => key === before[i]));
  for (const key of keys) if (!slots.includes(key)) slots[slots.indexOf(undefined)] = key;
  coloursByChart.set(id, slots);
  return (key) => `colour-${slots.indexOf(key)}`;
}

const swing = (layer) => layer.peak - Math.min(...layer.values);

/** Bottom first. What moves lies on top, so that it does not tilt the layers that are steady. */
function stacked({ id, palette = id, times, layers }) {
  const all = layers
    .map((layer) => ({ isBlamed: false, ...layer, peak: Math.max(...layer.values) }))
    .filter((layer) => layer.peak > 0)
    .sort((a, b) => b.isBlamed - a.isBlamed || b.peak - a.peak);
  const grey = all.filter((layer) => layer.isGrey);
  const spare = all.filter((layer) => layer.isSpare);
  const named = all.filter((each) => each.name && !each.isGrey && !each.isSpare).slice(0, COLOURS);
  const colourOf = colours(
    palette,
    named.map((layer) => layer.key),
  );
  const shown = [
    ...grey.map((layer) => ({ ...layer, colour: "colour-unattributed" })),
    ...named.map((layer) => ({ ...layer, colour: colourOf(layer.key) })),
  ].sort((a, b) => a.isBlamed - b.isBlamed || swing(a) - swing(b));
  shown.push(...spare.map((layer) => ({ ...layer, colour: "colour-spare" })));
  const others = all.filter((layer) => ![...grey, ...spare, ...named].includes(layer));
  const values = times.map((_, i) => format.sum(others.map((layer) => layer.values[i])));
  const hasRest = Math.max(...values) > 2 ** 20;
  return hasRest ? [{ name: "all others", values, colour: "colour-rest" }, ...shown] : shown;
}

function axes({ x, y, width, start, end, top }) {
  const step = 2 ** Math.ceil(Math.log2(top / 5));
  const sizes = Array.from({ length: Math.floor(top / step) + 1 }, (_, i) => i * step);
  const least = (end - start) / (width / 110);
  const gap = TIME_STEPS.find((each) => each > least) ?? DAY * Math.ceil(least / DAY);
  const zone = 60 * new Date(start * 1000).getTimezoneOffset(); // Ticks fall on local hours.
  const times = [];
  const first = Math.ceil((start - zone) / gap) * gap + zone;
  for (let time = first; x(time) < width - 28; time += gap) times.push(time);
  const isDay = (time) => gap >= 3600 && (time - zone) % DAY === 0;
  // An hour is added since, after the end of summer time, such a tick is just before midnight.
  const label = (time) => (isDay(time) ? format.day(time + 3600) : format.clock(time, gap < 60));
  return [
    sizes.map((bytes) => [
      line("grid", [x(start), y(bytes)], [x(end), y(bytes)]),
      svg(
        "text",
        { class: "end", x: x(start) - 8, y: y(bytes) + 4 },
        format.size(bytes).replace(/\.0+\b/, ""),
      ),
    ]),
    times.map((time) => svg("text", { class: "middle", x: x(time), y: y(0) + 17 }, label(time))),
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
  const outline = times.map((time, i) => [x(time), y(totals[i] ?? 0)]);
  return [bands, svg("path", { class: "total", d: path(outline) })];
}

/** A limit that is off the scale is only named. */
function limitLine({ limit, limitName }, { x, y, start, end, top }) {
  const text = `${limitName} ${format.size(limit)}${limit > top ? ", far above" : ""}`;
  return [
    limit <= top && line("kill", [x(start), y(limit)], [x(end), y(limit)]),
    svg(
      "text",
      { class: limit > top ? null : "kill", x: x(start) + 2, y: y(Math.min(limit, top)) - 6 },
      text,
    ),
  ];
}

function forecastLine({ limit, ahead }, { x, y, now, end }) {
  const seconds = Math.min(end - now, ahead.seconds);
  const reached = ahead.from + ((limit - ahead.from) * seconds) / ahead.seconds;
  return seconds > 0 && line("ahead", [x(now), y(ahead.from)], [x(now + seconds), y(reached)]);
}

/** Says what the upright lines are. */
function key(marks, moment) {
  const entries = [...new Set(marks.map((mark) => mark.title))].map((title) => {
    const [first, ...more] = marks.filter((mark) => mark.title === title);
    return html(
      "li",
      {},
      html("i", { class: MARK_CLASSES[first.kind] }),
      `${title}${more.length ? `, ${more.length + 1} times from` : " at"} ${moment(first.time)}`,
    );
  });
  return entries.length > 0 && html("ul", { class: "key" }, entries);
}

/** `sizeOf` takes a layer, or the total in the same shape. */
function legend(heading, total, stack, sizeOf) {
  const entry = (layer) =>
    html(
      "li",
      { class: layer === total ? "total" : layer.isBlamed ? "blamed" : null },
      html("i", { class: layer.colour && `swatch ${layer.colour}` }),
      html("span", {}, wrappable(layer.name), layer.detail && [" ", muted(layer.detail)]),
      html("span", { class: "rate" }, layer.rate && format.growth(layer.rate)),
      html("span", { class: "number" }, format.size(sizeOf(layer))),
    );
  return html(
    "div",
    { class: "legend" },
    html("h3", {}, heading),
    html("ul", {}, [total, ...[...stack].reverse()].map(entry)),
  );
}

/**
 * Returns a chart and its legend. `series` has:
 * - `id`, `about`, `limit` and `limitName`; `isFarBelow` scales it to the totals alone;
 *   charts with the same `palette` give a layer the same colour;
 * - `times`, `totals`, and `layers` of { key, name, values, detail, rate, isBlamed, isGrey }.
 *   A layer with no name is part of "all others", and one that `isSpare` lies pale on top;
 * - `marks` of { time, kind, title }, where `kind` is "warning", "restart" or "kill";
 * - while it is live, `now`, `used`, each layer's `used`, and perhaps `ahead`: { from, seconds }.
 *
 * `pointer` is the x of the mouse or finger in the chart, if any; the legend follows it. Without
 * one, the legend shows the present or, of what is over, the highest point.
 */
export function plot(series, { width, pointer }) {
  const { id, about, times, totals, limit, ahead } = series;
  const now = series.now ?? Math.max(times.at(-1), ...series.marks.map((mark) => mark.time));
  const start = Math.min(times[0] ?? now, now - 10);
  const isNear = ahead?.seconds < AHEAD_SECONDS;
  const end = isNear ? now + Math.min(1.1 * ahead.seconds, (now - start) / 2) : now;
  const highest = Math.max(...totals, 0);
  const top = Math.max(series.isFarBelow ? 1.1 * highest : limit, highest, 1024);
  const height = width < 500 ? 190 : 250;
  const [across, up] = [width - MARGIN.left - MARGIN.right, height - MARGIN.top - MARGIN.bottom];
  const x = (time) => MARGIN.left + (across * (time - start)) / (end - start);
  const y = (bytes) => MARGIN.top + up * (1 - bytes / top);
  const frame = { x, y, width, start, now, end, top };
  const upright = (name, time, ...title) => line(name, [x(time), y(0)], [x(time), y(top)], title);
  const moment = (time) => (now - start > DAY ? `${format.day(time)} ` : "") + format.clock(time);

  const distances = times.map((time) => Math.abs(x(time) - pointer));
  const pointed = pointer == null ? -1 : distances.indexOf(Math.min(...distances));
  const index = pointed < 0 && series.now == null ? totals.indexOf(highest) : pointed;
  const stack = stacked(series);
  const rank = ({ kind }) => Object.keys(MARK_CLASSES).indexOf(kind); // A kill is drawn on top.
  const marks = series.marks
    .filter((mark) => mark.time >= start)
    .sort((a, b) => rank(a) - rank(b) || a.time - b.time);
  return html(
    "div",
    { class: "figure" },
    html(
      "div",
      {},
      svg(
        "svg",
        { class: "chart", "data-scope": id, height, role: "img", "aria-label": about },
        axes(frame),
        times.length > 1 && areas(stack, times, totals, frame),
        limit > 0 && limitLine(series, frame),
        ahead && forecastLine(series, frame),
        marks.map(({ time, kind, title }) =>
          upright(MARK_CLASSES[kind], time, svg("title", {}, `${title} at ${moment(time)}`)),
        ),
        pointed >= 0 && upright("cursor", times[pointed]),
      ),
      key(marks, moment),
    ),
    legend(
      index < 0 ? "Now" : `${pointed < 0 ? "At the peak," : "Peaks at"} ${moment(times[index])}`,
      { name: "in all", values: totals, used: series.used },
      stack,
      ({ values, used }) => (index < 0 ? (used ?? values.at(-1)) : values[index]),
    ),
  );
}

/** Returns the chart of a scope in a status report, for the last `view.seconds`. */
export function chart(report, scope, view) {
  const now = report.history_times.at(-1) ?? report.time;
  const first = Math.max(
    0,
    report.history_times.findIndex((time) => time >= now - view.seconds),
  );
  const [clusterOf, threshold] = [format.clusterNames(report), scope.kill_threshold_bytes];
  const groups = [...report.groups, ...(report.ended_groups ?? [])];
  const drivers = groups.filter((row) => row.role === "driver").map((row) => row.group);
  const layer = (row) => ({
    key: format.groupKey(row),
    name: format.groupName(row),
    values: report.history_times.map((_, i) => row.history_bytes[i] ?? 0).slice(first),
    detail: [
      row.processes > 1 && `×${format.count(row.processes)} `,
      // A script counts as another group before it has joined Ray.
      row.role === "other" && drivers.includes(row.group) && "outside Ray ",
      clusterOf(row),
    ],
    rate: row.growth_bytes_per_second,
    used: row.memory_bytes,
    isBlamed: Boolean(scope.grower) && format.groupKey(row) === format.groupKey(scope.grower),
    isGrey: row.role === "unattributed",
  });
  // Under a phase's warning it is the peaks that climb to the threshold.
  const phase = format.warnedPhase(scope);
  const from = phase ? threshold - Math.max(0, phase.spare_bytes) : scope.used_bytes;
  const series = {
    id: scope.scope,
    about: `Memory of ${format.scopeName(scope)} by group, over time`,
    limit: threshold,
    limitName: "kill threshold",
    times: report.history_times.slice(first),
    totals: scope.history_bytes.slice(first),
    layers: groups.filter((row) => row.scope === scope.scope).map(layer),
    marks: scope.marks,
    now: report.job?.has_ended ? null : now,
    used: scope.used_bytes,
    ahead: scope.exhaustion && { from, seconds: scope.exhaustion.seconds_left },
  };
  return plot(series, view);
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
