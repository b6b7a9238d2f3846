// Methods, GPUs, object stores, disks and tokens.

import { sparkline } from "./chart.js";
import { card, html, item, meter, muted, note, wrappable } from "./dom.js";
import * as format from "./format.js";
import { overflowPace, owned, ranked } from "./table.js";

const TREND_SECONDS = 3600;
const MOST_HOLDERS = 3;
const MOST_ITEMS = 8;
const LEAST_RISE = 2 ** 20;

const usage = (used, capacity) =>
  [used, capacity].map((bytes) => (bytes == null ? "?" : format.size(bytes))).join(" of ");

const growth = (rate) => rate && html("span", { class: "rising" }, format.growth(rate));

const trendLine = (...parts) => html("div", { class: "trend-line" }, parts);

/** The last hour, the growth, and the time left if a warning stands. */
function trend(report, resource) {
  const rate = format.rateOf(resource);
  return trendLine(
    sparkline(report, resource.history_bytes, rate, TREND_SECONDS),
    growth(rate),
    resource.exhaustion && html("span", {}, format.timeLeft(resource)),
  );
}

const holder = (name, pace, figure) =>
  html("div", { class: "holder" }, html("span", {}, wrappable(name)), pace, html("span", {}, figure));

/** The first `most` of some nodes, and a button that opens the rest in place. */
export function folded(view, key, nodes, most, tag = "div") {
  if (nodes.length <= most + 1) return nodes;
  const isOpen = view.opened.has(key);
  const label = isOpen ? "Show fewer" : `${nodes.length - most} more`;
  const button = html("button", { "data-open": key, "aria-expanded": isOpen }, label);
  return [...(isOpen ? nodes : nodes.slice(0, most)), html(tag, { class: "more" }, button)];
}

/** The first processes in a column of the table, and a button that shows the others there. */
function leaders(processes, column, filter, draw) {
  const button = html("button", { "data-list": column, "data-filter": filter }, "Show all");
  return [
    ranked(processes, column).slice(0, MOST_HOLDERS).map(draw),
    processes.length > MOST_HOLDERS && html("div", { class: "more" }, button),
  ];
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

/** Each process on a GPU, and what else its groups hold. Whoever grows comes first. */
function gpuHolders(report, gpu) {
  const share = (row) => row.gpu_memory.find((each) => each.uuid === gpu.uuid);
  const processes = report.processes.filter(share);
  const rests = report.groups.filter(share).map((group) => {
    const members = membersOf(group, processes);
    const bytes = share(group).bytes - format.sum(members.map((each) => share(each).bytes));
    return { ...(members.length ? {} : share(group)), name: group.group, bytes };
  });
  const rate = (row) => row.growth_bytes_per_second ?? 0;
  return [...processes.map((p) => ({ ...share(p), name: format.processName(p) })), ...rests]
    .filter((row) => row.bytes > 0)
    .sort((a, b) => rate(b) - rate(a) || b.bytes - a.bytes)
    .map((row) => holder(row.name, growth(rate(row)), format.size(row.bytes)));
}

function gpuItem(report, gpu, view) {
  return item(
    [html("b", {}, `GPU ${gpu.gpu} `), muted(gpu.model)],
    usage(gpu.used_bytes, gpu.capacity_bytes),
    meter(gpu.used_bytes / gpu.capacity_bytes, gpu),
    trend(report, gpu),
    gpu.allocated_bytes != null && html("p", {}, insideTheGpu(gpu)),
    gpu.phases.length > 0 && note(gpu.phases[0].text),
    folded(view, gpu.uuid, gpuHolders(report, gpu), MOST_HOLDERS),
  );
}

function storeItem(report, raylet) {
  const cluster = format.clusterNames(report)(raylet);
  const name = [html("b", {}, `Raylet ${raylet.node_id.slice(0, 8)} `), muted(cluster)];
  if (!raylet.up) return item(name, "vanished", note(raylet.ray_session));
  const [used, capacity] = [raylet.object_store_used_bytes, raylet.object_store_capacity_bytes];
  const owners = report.processes.filter((p) => p.node_id === raylet.node_id && owned(p));
  return item(
    name,
    usage(used, capacity),
    used != null && capacity && meter(used / capacity, raylet.object_store),
    trend(report, raylet.object_store),
    Object.entries(raylet.spill_bytes).map(([device, bytes]) =>
      bytes
        ? [
            html("p", {}, `${format.size(bytes)} spilled to ${device}`),
            trend(report, raylet.spill[device]),
          ]
        : note(`Nothing spilled to ${device}`),
    ),
    owners.length ? note("Owners of objects, in memory or spilled") : used > 0 && note("No owner is known."),
    leaders(owners, "objects", "", (p) =>
      holder(
        format.processName(p),
        growth(p.owned_object_growth_bytes_per_second),
        format.size(owned(p)),
      ),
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
      overflowPace(report, group),
    ),
    leaders(
      membersOf(group, report.processes).filter((p) => p.token_overflows),
      "overflows",
      group.group,
      (p) => holder(format.processName(p), overflowPace(report, p), format.count(p.token_overflows)),
    ),
    Object.entries(group.token_clip_ratios).map(([kind, ratio]) =>
      note(`${(100 * ratio).toFixed(1)}% of ${kind}s clipped`),
    ),
  );
}

export function resources(report, view) {
  const overflowing = report.groups.filter(
    (group) => group.token_overflows || Object.keys(group.token_clip_ratios).length,
  );
  const methods = report.methods.filter(
    (each) => Math.max(each.rise_bytes, each.gpu_rise_bytes) >= LEAST_RISE,
  );
  const items = (rows, draw) => rows.map((row) => draw(report, row, view));
  const longCard = (id, title, nodes) => card(id, title, folded(view, id, nodes, MOST_ITEMS, "li"));
  return [
    longCard("methods", "What a call adds", items(methods, methodItem)),
    card("gpus", "GPU memory", items(report.gpus, gpuItem)),
    card("stores", "Object store", items(report.raylets, storeItem)),
    card("disks", "Disks", items(report.disks, diskItem)),
    longCard("tokens", "Token overflows", items(ranked(overflowing, "overflows"), tokenItem)),
  ];
}
