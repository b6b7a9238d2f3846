// What is truly growing, how long a scope has left, and who is to blame.
//
// A plain slope blames a trainer in the upswing of its step, or a model that was just loaded. So
// a series counts as rising only if its floor or its peaks rose through a whole window.

import { groupKey, sum } from "./format.js";

export const GROWTH_SECONDS = 600; // The span of the report's growth_bytes_per_second.
const WINDOWS = [3600, 600, 120, 30];
const MIN_POINTS = 5;
const MIN_HISTORY_SECONDS = 10;
const NOISE = 2 ** 20 / 60;
const HORIZON_SECONDS = 7 * 86400;
const trends = new WeakMap();

/** [time, bytes] over the last `seconds`. Times are unevenly spaced. */
export function points(report, row, seconds) {
  const start = report.history_times.at(-1) - seconds;
  return report.history_times
    .map((time, index) => [time, row.history_bytes[index]])
    .filter(([time, bytes]) => time >= start && bytes != null);
}

const span = (series) => (series.length ? series.at(-1)[0] - series[0][0] : 0);

function valueAt(series, time) {
  const index = series.findIndex(([at]) => at >= time);
  if (index <= 0) return series.at(index)[1];
  const [[start, from], [end, to]] = [series[index - 1], series[index]];
  return from + ((to - from) * (time - start)) / (end - start);
}

function extremes(series, start, end) {
  const inside = series.filter(([time]) => time > start && time < end).map(([, bytes]) => bytes);
  const sizes = [valueAt(series, start), ...inside, valueAt(series, end)];
  return { low: Math.min(...sizes), high: Math.max(...sizes) };
}

/** Compares the four quarters of the series' last `seconds`. One jump can lift at most two. */
function rise(series, seconds) {
  const [[now, latest], quarter] = [series.at(-1), seconds / 4];
  const parts = [4, 3, 2, 1].map((n) =>
    extremes(series, now - n * quarter, now - (n - 1) * quarter),
  );
  const stepOf = (edge) => {
    const [least, median] = [1, 2, 3]
      .map((i) => parts[i][edge] - parts[i - 1][edge])
      .sort((a, b) => a - b);
    return Math.min(median, 2 * least);
  };
  const [step, { high }] = [Math.max(stepOf("low"), stepOf("high")), parts[3]];
  const isSampled = now - series.at(-MIN_POINTS)[0] <= seconds;
  const isNewHigh = high - extremes(series, series[0][0], now - quarter).high > step / 4;
  const wasFreed = latest < parts[2].low - step / 2;
  const isRising = step / quarter >= NOISE && isSampled && isNewHigh && !wasFreed;
  return { rate: isRising ? step / quarter : 0, seconds, high };
}

/** The rise over the longest window, unless a shorter one shows that it has sped up. */
export function trend(report, row) {
  if (!trends.has(row)) {
    const series = points(report, row, WINDOWS[0]);
    const isKnown = span(series) >= MIN_HISTORY_SECONDS && series.length >= MIN_POINTS;
    const rises = isKnown ? WINDOWS.map((each) => rise(series, Math.min(each, span(series)))) : [];
    const best = rises.reduce((a, b) => (b.rate > 2 * a.rate ? b : a), rises[0] ?? { rate: 0 });
    const hasEnded = row.history_bytes.at(-1) == null;
    trends.set(row, { ...best, isKnown, rate: hasEnded ? 0 : best.rate });
  }
  return trends.get(row);
}

/** For the table: the trend, or else the report's slope, unless that is only part of a cycle. */
export function growth(report, row) {
  const [{ rate }, slope] = [trend(report, row), row.growth_bytes_per_second];
  if (rate) return { rate, kind: "rising" };
  if (Math.abs(slope ?? 0) < NOISE) return { rate: 0, kind: slope == null ? "" : "flat" };
  const series = points(report, row, WINDOWS[0]);
  if (span(series) > GROWTH_SECONDS) {
    const now = series.at(-1)[0];
    const before = extremes(series, series[0][0], now - GROWTH_SECONDS);
    const recent = extremes(series, now - GROWTH_SECONDS, now);
    const beyond = slope > 0 ? recent.high - before.high : before.low - recent.low;
    if (beyond < (Math.abs(slope) * GROWTH_SECONDS) / 10) return { rate: 0, kind: "varies" };
  }
  return { rate: slope, kind: "changed" };
}

/** The group that rises fastest, or its one process that does most of the rising. */
function culprit(report, groups) {
  const fastest = (rows) =>
    rows.map((row) => ({ row, ...trend(report, row) })).sort((a, b) => b.rate - a.rate)[0];
  const group = fastest(groups);
  if (!group?.rate) return null;
  const process = fastest(report.processes.filter((p) => groupKey(p) === groupKey(group.row)));
  return process?.rate > 0.6 * group.rate ? process : group;
}

export function forecast(report, scope) {
  const groups = report.groups.filter((group) => group.scope === scope.scope);
  const own = trend(report, scope);
  // One group's cycle on top of another's leak looks like a faster leak than there is.
  const ofGroups = sum(groups.map((group) => trend(report, group).rate));
  const rate = ofGroups ? Math.min(own.rate, ofGroups) : own.rate;
  const blamed = culprit(report, groups);
  const headroom = scope.kill_threshold_bytes - scope.used_bytes;
  const peakHeadroom = scope.kill_threshold_bytes - Math.max(scope.peak_bytes, scope.used_bytes);
  const isNear = peakHeadroom < 0.05 * scope.limit_bytes;
  // The kill comes at the top of a cycle, so the line starts from the latest one.
  const from = own.high < scope.kill_threshold_bytes ? own.high : scope.used_bytes;
  const ahead = rate ? (scope.kill_threshold_bytes - from) / rate : Infinity;
  const left = headroom <= 0 ? 0 : ahead < HORIZON_SECONDS ? ahead : Infinity;
  const isCritical = left < 30 * 60 || peakHeadroom <= 0;
  return {
    isKnown: own.isKnown,
    isNear,
    rate,
    seconds: rate < own.rate ? blamed.seconds : own.seconds,
    headroom,
    from,
    left,
    level: isCritical ? "critical" : left < 12 * 3600 || isNear ? "warning" : "fine",
    culprit: blamed,
  };
}
