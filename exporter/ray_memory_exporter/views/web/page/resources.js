// GPUs, object stores, disks and tokens.

import { html, muted, svg } from "./dom.js";
import * as format from "./format.js";

export const card = (id, title, items) =>
  items.length > 0 &&
  html("section", { class: "card", id }, html("h2", {}, title), html("ul", {}, items));

export const item = (name, figure, ...below) =>
  html(
    "li",
    {},
    html(
      "div",
      { class: "bar" },
      html("span", {}, name),
      html("span", { class: "number" }, figure),
    ),
    below,
  );

export const note = (...children) => html("small", {}, children);

const usage = (used, capacity) =>
  [used, capacity].map((bytes) => (bytes == null ? "?" : format.size(bytes))).join(" of ");

function meter(ratio, level, threshold) {
  const at = (part) => `${(100 * Math.min(1, part)).toFixed(1)}%`;
  return svg(
    "svg",
    { class: `meter ${level}`, "aria-hidden": "true" },
    svg("rect", { class: "track", y: 2, width: "100%", height: 8, rx: 2 }),
    svg("rect", { class: "used", y: 2, width: at(ratio || 0), height: 8, rx: 2 }),
    threshold && svg("rect", { class: "limit", x: at(threshold), width: 2, height: 12 }),
  );
}

export const fullness = (used, capacity) =>
  capacity && used / capacity >= 0.95 ? "warning" : "fine";

export const diskRatio = (disk) => 1 - disk.available_bytes / disk.capacity_bytes;

export function diskLevel(disk) {
  const room = Math.min(disk.threshold_ratio, 0.95) - diskRatio(disk);
  return room <= 0 ? "critical" : room < 0.05 ? "warning" : "fine";
}

/** Largest first. A group with one process on the GPU is named by that process. */
export function gpuHolders(report, gpu) {
  const held = (row) => row.gpu_memory.find((each) => each.uuid === gpu.uuid)?.bytes ?? 0;
  const processes = report.processes.filter(held);
  return report.groups
    .filter(held)
    .sort((a, b) => held(b) - held(a))
    .map((group) => {
      const members = processes.filter((p) => format.groupKey(p) === format.groupKey(group));
      const name = members.length === 1 ? format.processName(members[0]) : group.group;
      return `${name} ${format.size(held(group))}`;
    });
}

function gpuItem(report, gpu) {
  const [used, capacity] = [gpu.used_bytes, gpu.capacity_bytes];
  const holders = gpuHolders(report, gpu);
  return item(
    [html("b", {}, `GPU ${gpu.gpu} `), muted(gpu.model)],
    usage(used, capacity),
    meter(used / capacity, fullness(used, capacity)),
    note(holders.slice(0, 3).join(" · "), holders.length > 3 && ` · ${holders.length - 3} more`),
  );
}

function storeItem(report, raylet) {
  const cluster = format.clusterNames(report)(raylet);
  const name = [html("b", {}, `Raylet ${raylet.node_id.slice(0, 8)} `), muted(cluster)];
  if (!raylet.up) return item(name, "vanished", note(raylet.ray_session));
  const [used, capacity] = [raylet.object_store_used_bytes, raylet.object_store_capacity_bytes];
  const spills = Object.values(raylet.spill_bytes);
  const spilled = format.sum(spills);
  return item(
    name,
    usage(used, capacity),
    used != null && capacity && meter(used / capacity, fullness(used, capacity)),
    spills.length && note(spilled ? `${format.size(spilled)} spilled to disk` : "Nothing spilled"),
    cluster && note(raylet.ray_session),
  );
}

function diskItem(disk) {
  const purposes = [...new Set(disk.paths.map((each) => each.purpose))].join(", ");
  const title = disk.paths.map((each) => `${each.purpose}: ${each.path}`).join("\n");
  const [full, threshold] = [diskRatio(disk), disk.threshold_ratio];
  return item(
    [html("b", { title }, `${disk.device} `), muted(purposes)],
    `${format.size(disk.available_bytes)} free`,
    meter(full, diskLevel(disk), threshold),
    note(
      `${format.percent(full, 1)} of ${format.size(disk.capacity_bytes)} used; `,
      `Ray stops spilling at ${Number((100 * threshold).toFixed(1))}%`,
    ),
  );
}

function tokenItems(report) {
  const clusterOf = format.clusterNames(report);
  const clipped = (group) => Object.entries(group.token_clip_ratios);
  return report.groups
    .filter((group) => group.token_overflows || clipped(group).length)
    .sort((a, b) => b.token_overflows - a.token_overflows)
    .slice(0, 8)
    .map((group) =>
      item(
        [html("b", {}, `${group.group} `), muted(clusterOf(group))],
        format.count(group.token_overflows ?? 0),
        clipped(group).map(([kind, ratio]) =>
          note(`${(100 * ratio).toFixed(1)}% of ${kind}s clipped`),
        ),
      ),
    );
}

export const resources = (report) => [
  card(
    "gpus",
    "GPU memory",
    report.gpus.map((gpu) => gpuItem(report, gpu)),
  ),
  card(
    "stores",
    "Object store",
    report.raylets.map((raylet) => storeItem(report, raylet)),
  ),
  card("disks", "Disks", report.disks.map(diskItem)),
  card("tokens", "Token overflows", tokenItems(report)),
];
