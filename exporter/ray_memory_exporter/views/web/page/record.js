// What has happened, what cannot be seen, and the warnings at the top of the page.

import { html, muted } from "./dom.js";
import * as format from "./format.js";
import { card, diskLevel, diskRatio, fullness, gpuHolders, item, note } from "./resources.js";

const RECENT_SECONDS = 15 * 60;
const RUNBOOKS = new Map([
  ["ray_oom_kill", "RayOomKill"],
  ["kernel_oom_kill", "RayKernelOomKill"],
  ["worker_crash", "RayWorkerCrash"],
  ["gpu_oom", "RayGpuMemoryHigh"],
  ["disk_full", "RayDiskCritical"],
  ["object_store_full", "RayObjectStoreFull"],
]);

// By the exporter's clock, which need not agree with the browser's.
const ago = (report, time) =>
  html(
    "span",
    { title: new Date(time * 1000).toLocaleString() },
    `${format.duration(report.time - time)} ago`,
  );

function whose({ group, pids }) {
  const more = pids.length > 5 ? ", …" : "";
  return [group, pids.length && `pid ${pids.slice(0, 5).join(", ")}${more}`]
    .filter(Boolean)
    .join(", ");
}

function eventItem(report, event) {
  const scope = report.scopes.length > 1 && `in ${event.scope}`;
  const name = html(RUNBOOKS.has(event.event) ? "b" : "span", {}, format.eventName(event.event));
  return item(
    [name, event.count > 1 && ` ×${format.count(event.count)}`],
    muted(ago(report, event.time)),
    note([whose(event), scope].filter(Boolean).join(" ")),
  );
}

const shellWord = (text) =>
  /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;

const incidentItem = (report, incident) =>
  item(
    html("b", {}, format.eventName(incident.event)),
    muted(ago(report, incident.time)),
    html("p", {}, incident.verdict),
    incident.file
      ? html(
          "div",
          { class: "command" },
          html("code", {}, `ray-memory-exporter explain ${shellWord(incident.file)}`),
          html("button", { "data-copy": "" }, "Copy"),
        )
      : note("Not written to a file; the exporter's log says why."),
  );

function blindSpotItems(report) {
  const byCause = new Map(report.blind_spots.map((spot) => [spot.cause, spot]));
  return [...byCause.values()]
    .sort((a, b) => b.failure - a.failure)
    .map((spot) =>
      html("li", {}, html(spot.failure ? "b" : "span", {}, spot.cause), note(spot.mend)),
    );
}

export function record(report) {
  const events = report.events.map((event) => eventItem(report, event));
  const none = report.collectors.logs == null ? "The logs collector is off." : "None so far.";
  return [
    card(
      "incidents",
      "Incidents",
      (report.incidents ?? []).map((each) => incidentItem(report, each)),
    ),
    card("events", "Recent events", events.length ? events : [html("li", {}, muted(none))]),
    card("blind-spots", "What the exporter cannot see", blindSpotItems(report)),
  ];
}

const warning = (level, runbook, ...text) =>
  html(
    "li",
    { class: level },
    html("span", {}, text),
    html("a", { href: `runbooks/${runbook}.md` }, "Runbook"),
  );

/** Whatever is wrong beside host memory, which would otherwise be found only by scrolling. */
export function warnings(report) {
  const deaths = [...RUNBOOKS].map(([name, runbook]) => {
    const last = report.events.find((event) => event.event === name);
    return (
      last &&
      report.time - last.time < RECENT_SECONDS &&
      warning(
        "critical",
        runbook,
        html("b", {}, format.eventName(name)),
        " ",
        ago(report, last.time),
        whose(last) && `: ${whose(last)}`,
      )
    );
  });
  const raylets = report.raylets
    .filter((raylet) => !raylet.up)
    .map((raylet) =>
      warning(
        "critical",
        "RayletGone",
        html("b", {}, `Raylet ${raylet.node_id.slice(0, 8)} vanished`),
        " without a clean stop",
      ),
    );
  const disks = report.disks
    .filter((disk) => diskLevel(disk) !== "fine")
    .map((disk) =>
      warning(
        diskLevel(disk),
        "RayDiskCritical",
        html("b", {}, `Disk ${disk.device} is ${format.percent(diskRatio(disk), 1)} full`),
        `, with ${format.size(disk.available_bytes)} free`,
      ),
    );
  const fullGpus = report.gpus.filter(
    (gpu) => fullness(gpu.used_bytes, gpu.capacity_bytes) !== "fine",
  );
  const gpus =
    fullGpus.length > 0 &&
    warning(
      "warning",
      "RayGpuMemoryHigh",
      html("b", {}, `GPU ${fullGpus.map((gpu) => gpu.gpu).join(", ")} over 95% full`),
      gpuHolders(report, fullGpus[0])
        .slice(0, 1)
        .map((holder) => `: ${holder}`),
    );
  const failure = report.blind_spots.find((spot) => spot.failure);
  const blind =
    failure &&
    warning(
      "warning",
      "RayMemoryExporterBlind",
      html("b", {}, "Some figures are missing. "),
      failure.cause,
      " ",
      failure.mend,
    );
  return [deaths, raylets, disks, gpus, blind];
}
