// The top of the page: recent deaths, standing notices and the guard's acts.

import { html, runbookLink } from "./dom.js";
import * as format from "./format.js";

const MOST_NAMES = 6;

// By the exporter's clock, which need not agree with the browser's.
export const ago = (report, time) =>
  html(
    "span",
    { title: new Date(time * 1000).toLocaleString() },
    `${format.duration(report.time - time)} ago`,
  );

const isRecent = (report, time) => report.time - time < report.thresholds.event_seconds;

const lastTime = (incident) => incident.last_time ?? incident.time;

export const recentIncidents = (report) =>
  report.incidents.filter((incident) => isRecent(report, lastTime(incident)));

export const incidentId = (incident) => incident.name ?? `incident-${incident.time}`;

export const incidentLink = (incident) =>
  html("a", { href: `#${incidentId(incident)}` }, "Incident");

const some = (names, most) =>
  names.slice(0, most).join(", ") +
  (names.length > most ? `, and ${names.length - most} more` : "");

/** The culprit comes first, so that its own death is never among the "more". */
export function victims({ victims = [], culprit }, most = MOST_NAMES) {
  const isCulprit = (victim) => victim.pid === culprit?.pid;
  const name = ({ group, pid }) => (group && pid ? `${group} (pid ${pid})` : group || `pid ${pid}`);
  const known = victims.filter(({ group, pid }) => group || pid);
  return some(known.sort((a, b) => isCulprit(b) - isCulprit(a)).map(name), most);
}

export function eventParties({ group, pids }) {
  const numbers = pids.length && `${pids.length > 1 ? "pids" : "pid"} ${some(pids, MOST_NAMES)}`;
  return [group, numbers].filter(Boolean).join(", ");
}

const entry = (about, ...text) =>
  html("li", { class: about.severity }, text, " ", runbookLink(about));

const happening = (report, about, time, parties, link) =>
  entry(
    about,
    html("b", {}, about.summary),
    " ",
    ago(report, time),
    parties && `: ${parties}`,
    link && [" ", link],
  );

/** An event that has a cause is told by its incident, which knows the victims' classes. */
function deaths(report) {
  const incidents = recentIncidents(report);
  const isTold = (event) => event.cause && incidents.length;
  const untold = new Map();
  for (const event of report.events) {
    if (event.severity === "info" || !isRecent(report, event.time)) continue;
    if (!isTold(event)) untold.set(event.event, [...(untold.get(event.event) ?? []), event]);
  }
  // A crash loop makes many incidents, and gets one line.
  const byEvent = new Map();
  for (const each of incidents) byEvent.set(each.event, [...(byEvent.get(each.event) ?? []), each]);
  return [
    [...byEvent.values()].map(([latest, ...earlier]) => {
      const all = [latest, ...earlier].flatMap((each) => each.victims ?? []);
      const parties = victims({ victims: all, culprit: latest.culprit });
      return happening(report, latest, lastTime(latest), parties, incidentLink(latest));
    }),
    [...untold.values()].map((events) => {
      const parties = some(events.map(eventParties).filter(Boolean), MOST_NAMES);
      return happening(report, events[0], events[0].time, parties);
    }),
  ];
}

function standing(report) {
  const isOnACard = (notice) =>
    report.scopes.some((scope) =>
      scope.alerts.some((each) => each.kind === notice.kind && each.scope === notice.scope),
    );
  return report.notices
    .filter((notice) => !isOnACard(notice))
    .map((notice) => entry(notice, html("b", {}, notice.text), " ", notice.details.join(" ")));
}

/** Its latest act of each kind. A restart is told by its incident. */
function guardActs(report) {
  const recent = report.recent_notices.filter(
    ({ kind, time }) =>
      kind.startsWith("guard_") && kind !== "guard_restart" && isRecent(report, time),
  );
  return recent
    .filter((notice) => notice === recent.find((each) => each.kind === notice.kind))
    .map((notice) => happening(report, notice, notice.time, notice.text));
}

export function banner(report) {
  const isRayletTold = recentIncidents(report).some((each) => each.event === "raylet_gone");
  const raylets = report.raylets
    .filter((raylet) => !raylet.up && !isRayletTold)
    .map((raylet) =>
      entry(
        { severity: "critical", runbook: "RayletGone" },
        html("b", {}, `Raylet ${raylet.node_id.slice(0, 8)} vanished`),
      ),
    );
  const failure = report.blind_spots.find((spot) => spot.failure);
  const blind =
    failure &&
    entry(
      { severity: "warning", runbook: "RayMemoryExporterBlind" },
      html("b", {}, failure.cause),
      ` ${failure.mend}`,
    );
  return [deaths(report), raylets, standing(report), guardActs(report), blind];
}
