// A scope's card: how long is left, who is to blame, and the chart.

import { incidentLink, killIn } from "./banner.js";
import { chart } from "./chart.js";
import { figure, html, muted, runbookLink } from "./dom.js";
import * as format from "./format.js";

const RANGES = { "10 min": 600, "1 h": 3600, "12 h": 12 * 3600, "2 days": 48 * 3600 };

const alertLine = (alert, withDetails) =>
  html(
    "p",
    {},
    alert.text,
    " ",
    withDetails && muted(alert.details.join(" "), " "),
    runbookLink(alert),
  );

/** What a look inside a process found, for as long as its class is the one in question. */
function captures(report, scope) {
  const lately = report.incidents.filter(({ name }) => report.banner.some((b) => b.incident === name));
  const dead = lately.flatMap((each) => [each.culprit, ...each.victims]);
  const groups = [scope.grower, ...scope.alerts, ...dead].map((who) => who?.group).filter(Boolean);
  const capture = report.recent_notices.find(
    (notice) => notice.kind === "capture" && groups.includes(notice.group) && (notice.scope || scope.scope) === scope.scope,
  );
  return (
    capture &&
    html(
      "div",
      { class: "capture" },
      capture.text,
      capture.details.map((line) => html("code", { class: "spaced" }, line)),
    )
  );
}

/** After a kill the killed are gone, so whoever is largest now says nothing about the cause. */
function blame(report, scope) {
  const kill = killIn(report, scope);
  const { alerts, grower, largest } = scope;
  const isWarned = alerts.some((alert) => alert.seconds_left != null || alert.method);
  const phase = !kill && !isWarned && scope.phases[0];
  const fact = (who, text) => html("p", {}, html("strong", {}, who.name), text);
  return [
    alerts.map((alert) => alertLine(alert, !kill || alert.seconds_left != null)),
    kill && html("p", {}, kill.verdict, " ", incidentLink(kill)),
    grower &&
      !isWarned &&
      fact(
        grower,
        `: ${format.growth(grower.growth_bytes_per_second)}, now ${format.size(grower.bytes)}.`,
      ),
    phase && html("p", {}, phase.text),
    largest &&
      !(alerts.length || kill || grower || phase) &&
      fact(largest, ` holds the most, ${format.size(largest.bytes)}.`),
    captures(report, scope),
  ];
}

function figures(report, scope) {
  const { used_bytes: used, limit_bytes: limit, exhaustion } = scope;
  const rate = format.rateOf(scope);
  const step = scope.phases[0]?.growth_bytes_per_call;
  const room = scope.kill_threshold_bytes - used;
  const headroom = scope.headroom_bytes ?? room;
  const left = (time) => format.duration(time - report.time);
  return html(
    "dl",
    {},
    figure("Used", format.size(used), `${format.percent(used, limit)} of ${format.size(limit)}`),
    figure(
      "Headroom",
      format.size(headroom),
      headroom < room ? `${format.size(room)} free now` : `1-min peak ${format.size(scope.peak_bytes)}`,
    ),
    figure(
      "Growth",
      (rate && format.growth(rate)) ||
        (step && `+${format.size(step)} a call`) ||
        format.noGrowth(report, scope),
      exhaustion && `${left(exhaustion.earliest)} to ${left(exhaustion.latest)} left`,
    ),
  );
}

export function scopeCard(report, scope, view) {
  const watched = report.history_times.at(-1) - report.history_times[0] || 0;
  const ranges = Object.entries(RANGES).map(([name, seconds]) =>
    html("button", { "data-range": seconds, "aria-pressed": seconds === view.seconds }, name),
  );
  const hasEnded = report.job?.has_ended;
  const peak = format.size(Math.max(0, ...scope.history_bytes));
  const pointer = view.pointer?.scope === scope.scope ? view.pointer.x : null;
  return html(
    "section",
    { class: `card scope ${scope.severity ?? ""}` },
    html(
      "div",
      { class: "verdict" },
      html(
        "div",
        {},
        html("h3", {}, `Memory of ${format.scopeName(scope)}`),
        html("h2", {}, hasEnded ? `Peaked at ${peak}` : scope.headline),
        blame(report, scope),
      ),
      !hasEnded && figures(report, scope),
    ),
    chart(report, scope, { ...view, pointer }),
    watched > RANGES["10 min"] && html("div", { class: "ranges" }, ranges),
  );
}
