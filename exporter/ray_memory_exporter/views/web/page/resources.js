// Methods, GPUs, object stores, disks and tokens.

import { sparkline } from "./chart.js";
import { card, html, item, meter, muted, note, wrappable } from "./dom.js";
import * as format from "./format.js";

const TREND_SECONDS = 3600;
const MOST_HOLDERS = 3;
const [MOST_METHODS, LEAST_RISE] = [8, 2 ** 20];

const usage = (used, capacity) =>
  [used, capacity].map((bytes) => (bytes == null ? "?" : format.size(bytes))).join(" of ");

const trendLine = (...parts) => html("div", { class: "trend-line" }, parts);

/** The last hour, the growth, and the time left if a warning stands. */
function trend(report, resource) {
  const rate = format.rateOf(resource);
  return trendLine(
    sparkline(report, resource.history_bytes, rate, TREND_SECONDS),
    rate && html("span", { class: "rising" }, format.growth(rate)),
    resource.exhaustion && html("span", {}, format.timeLeft(resource)),
  );
}

/** The rows with the highest `amount`, each as `describe` words it. */
function leaders(rows, amount, describe) {
  const sorted = rows.filter(amount).sort((a, b) => amount(b) - amount(a));
  const more = sorted.length - MOST_HOLDERS;
  return note(
    sorted.slice(0, MOST_HOLDERS).map(describe).join(" · "),
    more > 0 && ` · ${more} more`,
  );
}

const membersOf = (group, processes) =>
  processes.filter((process) => format.groupKey(process) === format.groupKey(group));

const insideTheGpu = ({ allocated_bytes: tensors, ...gpu }) => [
  `Tensors ${format.size(tensors)} · cache ${format.size(gpu.reserved_bytes - tensors)}`,
  gpu.headroom_bytes != null && ` · headroom ${format.size(gpu.headroom_bytes)}`,
  gpu.allocation_retries > 0 && [" · ", html("b", {}, `retries ${gpu.allocation_retries}`)],
];

/** What its calls add. A phase also has what it leaves to spare, where it leaves least. */
function methodItem(report, method) {
  const phaseIn = (resources) =>
    resources
      .flatMap((resource) => resource.phases)
      .filter((p) => p.method === method.method && format.groupKey(p) === format.groupKey(method))
      .sort((a, b) => a.spare_bytes - b.spare_bytes)[0];
  const rise = (bytes, where, phase) =>
    bytes >= LEAST_RISE &&
    html(
      "div",
      {},
      `+${format.size(bytes)}${where}`,
      phase &&
        note(
          phase.growth_bytes_per_call > 0 &&
            html("span", { class: "rising" }, `+${format.size(phase.growth_bytes_per_call)} a call · `),
          `${format.size(Math.abs(phase.spare_bytes))} ${phase.spare_bytes < 0 ? "short" : "to spare"}`,
        ),
    );
  const calls = ["in its first call", "1 call"][method.calls] ?? `${format.count(method.calls)} calls`;
  return item(
    [html("b", {}, method.method), note(wrappable(method.group), ` · ${calls}`)],
    [
      rise(method.rise_bytes, "", phaseIn(report.scopes)),
      rise(method.gpu_rise_bytes, " on a GPU", phaseIn(report.gpus)),
    ],
  );
}

function gpuItem(report, gpu) {
  const share = (row) => row.gpu_memory.find((each) => each.uuid === gpu.uuid);
  // A group with one process on the GPU is named by that process.
  const describe = (group) => {
    const members = membersOf(group, report.processes.filter(share));
    const { bytes, growth_bytes_per_second: rate } = share(group);
    const name = members.length === 1 ? format.processName(members[0]) : group.group;
    return `${name} ${format.size(bytes)}${rate ? `, ${format.growth(rate)}` : ""}`;
  };
  return item(
    [html("b", {}, `GPU ${gpu.gpu} `), muted(gpu.model)],
    usage(gpu.used_bytes, gpu.capacity_bytes),
    meter(gpu.used_bytes / gpu.capacity_bytes, gpu),
    trend(report, gpu),
    gpu.allocated_bytes != null && html("p", {}, insideTheGpu(gpu)),
    gpu.phases.length > 0 && note(gpu.phases[0].text),
    leaders(report.groups, (group) => share(group)?.bytes, describe),
  );
}

function storeItem(report, raylet) {
  const cluster = format.clusterNames(report)(raylet);
  const name = [html("b", {}, `Raylet ${raylet.node_id.slice(0, 8)} `), muted(cluster)];
  if (!raylet.up) return item(name, "vanished", note(raylet.ray_session));
  const [used, capacity] = [raylet.object_store_used_bytes, raylet.object_store_capacity_bytes];
  const owned = (process) =>
    process.node_id === raylet.node_id && format.sum(Object.values(process.owned_object_bytes));
  return item(
    name,
    usage(used, capacity),
    used != null && capacity && meter(used / capacity, raylet.object_store),
    trend(report, raylet.object_store),
    leaders(
      report.processes,
      owned,
      (p) => `${format.processName(p)} owns ${format.size(owned(p))}`,
    ),
    used > 0 && !report.processes.some(owned) && note("No owner of its objects is known."),
    Object.entries(raylet.spill_bytes).map(([device, bytes]) =>
      bytes
        ? [
            html("p", {}, `${format.size(bytes)} spilled to ${device}`),
            trend(report, raylet.spill[device]),
          ]
        : note(`Nothing spilled to ${device}`),
    ),
    cluster && note(raylet.ray_session),
  );
}

function diskItem(report, disk) {
  const purposes = [...new Set(disk.paths.map((each) => each.purpose))].join(", ");
  const title = disk.paths.map((each) => `${each.purpose}: ${each.path}`).join("\n");
  const full = 1 - disk.available_bytes / disk.capacity_bytes;
  const { writer, threshold_ratio: threshold } = disk;
  const facts = [
    `${format.percent(full, 1)} of ${format.size(disk.capacity_bytes)} used`,
    purposes !== "output" && `Ray stops spilling at ${Number((100 * threshold).toFixed(1))}%`,
    writer && `${writer.name} writes ${format.size(writer.burst_bytes)} at a time`,
  ];
  return item(
    [html("b", { title }, `${disk.device} `), muted(purposes)],
    `${format.size(disk.available_bytes)} free`,
    meter(full, disk, threshold),
    trend(report, disk),
    note(facts.filter(Boolean).join("; ")),
  );
}

function tokenItem(report, group) {
  const rate = group.token_overflows_per_second;
  return item(
    [html("b", {}, wrappable(group.group), " "), muted(format.clusterNames(report)(group))],
    format.count(group.token_overflows ?? 0),
    trendLine(
      sparkline(report, group.token_overflow_history, rate, TREND_SECONDS, 1),
      rate && html("span", { class: "rising" }, `+${Number((60 * rate).toPrecision(2))}/min`),
    ),
    leaders(
      membersOf(group, report.processes),
      (process) => process.token_overflows,
      (process) => `${format.processName(process)} ${format.count(process.token_overflows)}`,
    ),
    Object.entries(group.token_clip_ratios).map(([kind, ratio]) =>
      note(`${(100 * ratio).toFixed(1)}% of ${kind}s clipped`),
    ),
  );
}

export function resources(report) {
  const overflowing = report.groups
    .filter((group) => group.token_overflows || Object.keys(group.token_clip_ratios).length)
    .sort((a, b) => b.token_overflows - a.token_overflows)
    .slice(0, 8);
  const items = (rows, draw) => rows.map((row) => draw(report, row));
  const methods = report.methods
    .filter((each) => Math.max(each.rise_bytes, each.gpu_rise_bytes) >= LEAST_RISE)
    .slice(0, MOST_METHODS);
  return [
    card("methods", "What a call adds", items(methods, methodItem)),
    card("gpus", "GPU memory", items(report.gpus, gpuItem)),
    card("stores", "Object store", items(report.raylets, storeItem)),
    card("disks", "Disks", items(report.disks, diskItem)),
    card("tokens", "Token overflows", items(overflowing, tokenItem)),
  ];
}
