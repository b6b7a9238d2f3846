// The top of the page: recent deaths, standing notices and the guard's acts.

import { html, runbookLink } from "./dom.js";
import * as format from "./format.js";

// By the exporter's clock, which need not agree with the browser's.
export const ago = (report, time) =>
  html(
    "span",
    { title: new Date(time * 1000).toLocaleString() },
    `${format.duration(report.time - time)} ago`,
  );

export const incidentLink = ({ incident }) =>
  incident && html("a", { href: `#${incident}` }, "Incident");

export function banner(report) {
  const isOnACard = ({ kind, scope }) =>
    report.scopes.some((card) => card.alerts.some((a) => a.kind === kind && a.scope === scope));
  return report.banner
    .filter((line) => !isOnACard(line))
    .map((line) =>
      html(
        "li",
        { class: line.severity },
        html("b", {}, line.title),
        line.time != null && [" ", ago(report, line.time)],
        line.text && `: ${line.text}`,
        [...line.details, incidentLink(line), runbookLink(line)].map((part) => part && [" ", part]),
      ),
    );
}
