// The top of the page: recent deaths, standing notices and the guard's acts.

import { html, runbookLink } from "./dom.js";
import * as format from "./format.js";

// By the exporter's clock, which need not agree with the browser's, and which stops with the job.
export const ago = (report, time) =>
  html(
    "span",
    { title: new Date(time * 1000).toLocaleString() },
    report.job?.has_ended ? `at ${format.clock(time)}` : `${format.duration(report.time - time)} ago`,
  );

export const incidentLink = ({ incident }) =>
  incident && html("a", { href: `#${incident}` }, "Incident");

/** The kill whose verdict a scope's card gives. */
export const killIn = (report, { scope }) =>
  report.banner.find((line) => line.cause === "host_memory" && (line.scope || scope) === scope);

/** It leaves out what the first card says, since that is in sight too. */
export function banner(report, first) {
  const isOnTheCard = ({ kind, scope }) =>
    first?.alerts.some((alert) => alert.kind === kind && alert.scope === scope);
  const draw = (line) => {
    const verdict = line !== (first && killIn(report, first)) && line.verdict;
    const more = [...line.details, incidentLink(line), runbookLink(line)];
    return html(
      "li",
      { class: line.severity },
      html("b", {}, line.title),
      line.time != null && [" ", ago(report, line.time)],
      line.text && `: ${line.text}`,
      more.map((part) => part && [" ", part]),
      verdict && html("p", {}, verdict),
    );
  };
  return report.banner.filter((line) => !isOnTheCard(line)).map(draw);
}

export function ending({ job: { exit_status: status }, time }) {
  const how = status < 0 ? `, by signal ${-status}` : status != null && `, with status ${status}`;
  return [
    html("b", {}, "The job has ended", how, "."),
    ` The figures below are its last, from just before ${format.clock(time)}. For its report, run `,
    html("code", {}, "ray-memory-exporter report"),
  ];
}
