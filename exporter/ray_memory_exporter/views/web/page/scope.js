// A scope's card: how long is left, who is to blame, and the chart.

import { chart } from "./chart.js";
import { html } from "./dom.js";
import * as format from "./format.js";

const RANGES = { "10 min": 600, "1 h": 3600, "12 h": 12 * 3600 };

export function headline({ left, isNear, isKnown, headroom, culprit }) {
  if (left === 0) return "Memory is over the kill threshold";
  if (left < Infinity) return `About ${format.duration(left)} left at this rate`;
  if (isNear) return "Memory is close to the kill threshold";
  // While a part grows and the whole does not, something else is shrinking, and that will end.
  return isKnown && !culprit ? "Memory is not running out" : `${format.size(headroom)} to spare`;
}

function subject(row) {
  if (row.pid != null) return format.processName(row);
  if (row.role === "unattributed") return "Unattributed memory";
  if (row.role === "object_store") return "The object store";
  return row.processes > 1 ? `${row.group} (${format.count(row.processes)} processes)` : row.group;
}

function blame(report, scope, { culprit, isKnown }) {
  if (culprit) {
    const { row, rate } = culprit;
    const facts = `${format.size(rate * 60)} a minute, and holds ${format.size(row.memory_bytes)}`;
    return [html("strong", {}, subject(row)), ` is growing by ${facts}.`];
  }
  const inScope = (row) => row.scope === scope.scope && row.memory_bytes;
  const group = report.groups.find(inScope); // The report lists the largest first.
  const process =
    group && report.processes.find((p) => format.groupKey(p) === format.groupKey(group));
  const largest = process?.memory_bytes > 0.6 * group?.memory_bytes ? process : group;
  return [
    largest && [
      html("strong", {}, subject(largest)),
      ` holds the most, ${format.size(largest.memory_bytes)}.`,
    ],
    !isKnown && " Growth is not known yet.",
  ];
}

const figure = (name, value, detail) =>
  html("div", {}, html("dt", {}, name), html("dd", {}, value, html("small", {}, detail)));

function figures(scope, { headroom, rate, isKnown, seconds }) {
  const [used, limit] = [scope.used_bytes, scope.limit_bytes];
  return html(
    "dl",
    {},
    figure("Used", format.size(used), `${format.percent(used, limit)} of ${format.size(limit)}`),
    figure("Headroom", format.size(headroom), `1-min peak ${format.size(scope.peak_bytes)}`),
    isKnown
      ? figure(
          "Growth",
          rate ? format.perMinute(rate) : "no trend",
          `over ${format.duration(seconds)}`,
        )
      : figure("Growth", "…", "measuring"),
  );
}

export function scopeCard(report, scope, outlook, view) {
  const span = report.history_times.at(-1) - report.history_times[0];
  const ranges = Object.entries(RANGES).map(([name, seconds]) =>
    html("button", { "data-range": seconds, "aria-pressed": seconds === view.seconds }, name),
  );
  const pointer = view.pointer?.scope === scope.scope ? view.pointer.x : null;
  return html(
    "section",
    { class: `card scope ${outlook.level}` },
    html(
      "div",
      { class: "verdict" },
      html(
        "div",
        {},
        html("h3", {}, `Memory of ${format.scopeName(scope)}`),
        html("h2", {}, headline(outlook)),
        html("p", {}, blame(report, scope, outlook)),
      ),
      figures(scope, outlook),
    ),
    chart(report, scope, outlook, { ...view, pointer }),
    span > RANGES["10 min"] && html("div", { class: "ranges" }, ranges),
  );
}
