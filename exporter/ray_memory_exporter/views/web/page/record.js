// What has happened, and what cannot be seen.

import { ago } from "./banner.js";
import { card, html, item, muted, note, runbookLink } from "./dom.js";
import * as format from "./format.js";

const MOST_VICTIMS = 20; // that the exporter lists

const eventParties = ({ group, pids }) =>
  [group, pids.length && `${pids.length > 1 ? "pids" : "pid"} ${pids.join(", ")}`]
    .filter(Boolean)
    .join(", ");

const victim = ({ group, pid }) => (group && pid ? `${group} (pid ${pid})` : group || `pid ${pid}`);

function eventItem(report, event) {
  const scope = report.scopes.length > 1 && ` in ${event.scope}`;
  const inAll = event.group && event.pids.length > 1 && " in all";
  return item(
    [
      html(event.severity === "info" ? "span" : "b", {}, event.summary),
      event.count > 1 && [` ×${format.count(event.count)}`, inAll],
    ],
    muted(ago(report, event.time)),
    note(eventParties(event), scope),
  );
}

/** Alerts as they came and went, captures, and the guard's acts. */
const noticeItem = (report, notice) =>
  item(
    html("b", {}, notice.state === "event" ? notice.summary : `${notice.kind} ${notice.state}`),
    muted(ago(report, notice.time)),
    html("p", {}, notice.text),
    notice.details.map((line) =>
      note(notice.kind === "capture" ? html("code", { class: "spaced" }, line) : line),
    ),
  );

const shellWord = (text) =>
  /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;

const idOf = (incident) => incident.name ?? `incident-${incident.time}`;

function incidentItem(report, incident, linked) {
  const victims = (incident.victims ?? []).filter(({ group, pid }) => group || pid);
  const verb = incident.event === "guard_restart" ? "Restarted" : "Died";
  const cut = incident.victims?.length >= MOST_VICTIMS;
  const entry = item(
    [html("b", {}, incident.summary), " ", runbookLink(incident)],
    html("a", { href: `#${idOf(incident)}`, class: "muted" }, ago(report, incident.time)),
    html("p", {}, incident.verdict),
    victims.length && note(`${verb}: ${victims.map(victim).join(", ")}`, cut && ", and those in its file"),
    incident.file
      ? html(
          "div",
          { class: "command" },
          html("code", {}, `ray-memory-exporter explain ${shellWord(incident.file)}`),
          html("button", { "data-copy": "" }, "Copy"),
        )
      : note("Not written to a file; the exporter's log says why."),
  );
  entry.id = idOf(incident);
  if (entry.id === linked) entry.className = "linked";
  return entry;
}

/** A link can outlive its incident's place in the list. */
const unlisted = (report, linked) =>
  /^incident-[\w.-]+$/.test(linked) && !report.incidents.some((each) => idOf(each) === linked)
    ? [
        html(
          "li",
          { class: "linked" },
          html("b", {}, `${linked} is not among this exporter's latest incidents.`),
          note("If its file is still in the incidents folder, ray-memory-exporter explain reads it."),
        ),
      ]
    : [];

function blindSpotItems(report) {
  const byCause = new Map(report.blind_spots.map((spot) => [spot.cause, spot]));
  return [...byCause.values()]
    .sort((a, b) => b.failure - a.failure)
    .map((spot) =>
      html("li", {}, html(spot.failure ? "b" : "span", {}, spot.cause), note(spot.mend)),
    );
}

/** Without those that the page tells better: as an incident, or at the top in today's figures. */
function pastNotices(report) {
  const isSame = (a, b) => ["kind", "state", "scope", "group"].every((key) => a[key] === b[key]);
  const standing = report.notices.map((now) => report.recent_notices.find((n) => isSame(n, now)));
  const isIncident = ({ kind, time }) =>
    report.incidents.some((each) => each.event === kind && Math.abs(each.time - time) < 2);
  return report.recent_notices.filter((each) => !standing.includes(each) && !isIncident(each));
}

/** `linked` is the id that the page's address points to. */
export function record(report, linked) {
  const events = report.events.map((event) => eventItem(report, event));
  const none = report.collectors.logs == null ? "The logs collector is off." : "None so far.";
  return [
    card("incidents", "Incidents", [
      ...unlisted(report, linked),
      ...report.incidents.map((each) => incidentItem(report, each, linked)),
    ]),
    card(
      "notices",
      "Notices",
      pastNotices(report).map((each) => noticeItem(report, each)),
    ),
    !report.cluster?.is_only_submitter &&
      card("events", "Recent events", events.length ? events : [html("li", {}, muted(none))]),
    card("blind-spots", "What the exporter cannot see", blindSpotItems(report)),
  ];
}
