// How long a scope has left, and who is to blame. It extends a straight line, and no more.

import { groupKey } from "./format.js";

export const GROWTH_SECONDS = 600; // The span of the report's growth_bytes_per_second.
const RUNAWAY_SECONDS = 60;
const MIN_HISTORY_SECONDS = 10;
const NOISE = 2 ** 20 / 60;
const HORIZON_SECONDS = 7 * 86400;

/** [time, bytes] over the last `seconds`. Times are unevenly spaced. */
export function points(report, row, seconds) {
  const start = report.history_times.at(-1) - seconds;
  return report.history_times
    .map((time, index) => [time, row.history_bytes[index]])
    .filter(([time, bytes]) => time >= start && bytes != null);
}

const withoutNoise = (rate) => (Math.abs(rate ?? 0) < NOISE ? 0 : rate);

export const growth = (row) => withoutNoise(row.growth_bytes_per_second);

const highest = (series) => Math.max(...series.map(([, bytes]) => bytes));

function slope(series) {
  const [first, last] = [series[0], series.at(-1)];
  return last && last[0] > first[0] ? withoutNoise((last[1] - first[1]) / (last[0] - first[0])) : 0;
}

/** False after a step, such as a model being loaded, and for a sawtooth that stays level. */
function isStillRising(series, rate) {
  const span = series.at(-1)[0] - series[0][0];
  const recent = series.filter(([time]) => time > series.at(-1)[0] - span / 3);
  return highest(recent) - highest(series.slice(0, -recent.length)) > 0.05 * rate * span;
}

/** True if the last minute rose throughout, and to well above all of the minutes before it. */
function isRunaway(series, minute) {
  const [middle, rate] = [minute.length >> 1, slope(minute)];
  const halves = [minute.slice(0, middle + 1), minute.slice(middle)];
  const gain = highest(minute) - highest(series.slice(0, -minute.length));
  const isSustained = halves.every((half) => slope(half) > rate / 4);
  return series.length > minute.length && isSustained && gain > (rate * RUNAWAY_SECONDS) / 3;
}

/** The group that grows fastest, or its one process that does most of the growing. */
function culprit(report, scope, rateOf) {
  const fastest = (rows) =>
    rows.map((row) => ({ row, rate: rateOf(row) })).sort((a, b) => b.rate - a.rate)[0];
  const group = fastest(report.groups.filter((g) => g.scope === scope.scope && g.memory_bytes));
  if (!(group?.rate > 0)) return null;
  const process = fastest(report.processes.filter((p) => groupKey(p) === groupKey(group.row)));
  return process?.rate > 0.6 * group.rate ? process : group;
}

export function forecast(report, scope) {
  const series = points(report, scope, GROWTH_SECONDS);
  const span = series.length ? series.at(-1)[0] - series[0][0] : 0;
  const isKnown = span >= MIN_HISTORY_SECONDS;
  const minute = points(report, scope, RUNAWAY_SECONDS);
  // Ten quiet minutes would hide most of a runaway that began just now.
  const runaway = slope(minute) > 2 * Math.max(0, growth(scope)) && isRunaway(series, minute);
  const rateOf = runaway ? (row) => slope(points(report, row, RUNAWAY_SECONDS)) : growth;
  const rate = isKnown ? rateOf(scope) : 0;
  const isRising = rate > 0 && (runaway || isStillRising(series, rate));
  const headroom = scope.kill_threshold_bytes - scope.used_bytes;
  const peakHeadroom = scope.kill_threshold_bytes - Math.max(scope.peak_bytes, scope.used_bytes);
  const isNear = peakHeadroom < 0.05 * scope.limit_bytes;
  const isInSight = isRising && headroom / rate < HORIZON_SECONDS;
  const left = headroom <= 0 ? 0 : isInSight ? headroom / rate : Infinity;
  const isCritical = left < 30 * 60 || peakHeadroom <= 0;
  return {
    isKnown,
    isRising,
    isNear,
    rate,
    rateOf,
    seconds: runaway ? RUNAWAY_SECONDS : span,
    headroom,
    left,
    level: isCritical ? "critical" : left < 12 * 3600 || isNear ? "warning" : "fine",
    culprit: isKnown ? culprit(report, scope, rateOf) : null,
  };
}
