// The table of actors and other processes.

import { sparkline } from "./chart.js";
import { html, muted, wrappable } from "./dom.js";
import * as format from "./format.js";

export const FIRST_ROWS = 12;
export const MORE_ROWS = 100;

// The report has the first rows of these columns, whatever the number of processes.
const LED = ["growth", "memory", "gpu", "objects", "overflows"];

const rising = (text) => html("span", { class: "rising" }, text);
export const owned = (process) => format.sum(Object.values(process.owned_object_bytes));
const onGpus = (process, key) => format.sum(process.gpu_memory.map((each) => each[key]));

/** How often a group or a process logs overflows now, or else when it last did. */
export function overflowPace(report, row) {
  const [rate, last] = [row.token_overflows_per_second, row.last_token_overflow_time];
  if (rate) return rising(`+${format.count(Math.round(60 * rate))}/min`);
  return last && muted(`last ${format.duration(report.time - last)} ago`);
}

const sizeOrBlank = (bytes) => (bytes ? format.size(bytes) : "");
const withNote = (text, note) => [text, note && html("small", {}, note)];

function nameCell(process, report, clusterOf) {
  const scope = report.scopes.length > 1 && report.scopes.find((s) => s.scope === process.scope);
  const facts = [
    process.actor_id ? `actor ${process.actor_id.slice(0, 8)}` : process.role,
    process.rank && `rank ${process.rank}`,
    clusterOf(process),
    scope && format.scopeName(scope),
  ];
  const title = [process.group, process.actor_name, process.actor_id, process.ray_session];
  return html(
    "div",
    { title: title.filter(Boolean).join("\n") },
    html("div", {}, html("b", {}, wrappable(process.group)), " ", process.actor_name),
    html("small", {}, [`pid ${process.pid}`, ...facts].filter(Boolean).join(" · ")),
  );
}

// An optional column is left out while no row has a value for it. In one with a `rate`, whoever
// grows comes before whoever has most.
const COLUMNS = {
  name: { title: "Name", value: (p) => `${p.group} ${p.actor_name}`, cell: nameCell },
  memory: {
    title: "Memory",
    value: (p) => p.memory_bytes,
    cell: (p) =>
      withNote(
        format.size(p.memory_bytes),
        p.children_memory_bytes && `children ${format.size(p.children_memory_bytes)}`,
      ),
  },
  growth: {
    title: "Growth",
    rate: (p) => p.growth_bytes_per_second,
    // Then come those that grow in any other column.
    value: (p) => format.sum(["gpu", "objects", "overflows"].map((key) => COLUMNS[key].rate(p))),
    cell: (p, report) =>
      p.growth_bytes_per_second
        ? rising(format.growth(p.growth_bytes_per_second))
        : !report.job?.has_ended && muted(p.history_bytes.length ? format.noGrowth(report, p) : "none"),
  },
  trend: {
    title: "Last 10 min",
    cell: (p, report) => sparkline(report, p.history_bytes, p.growth_bytes_per_second),
  },
  peak: { title: "1-min peak", value: (p) => p.peak_bytes, cell: (p) => format.size(p.peak_bytes) },
  gpu: {
    title: "GPU",
    optional: true,
    value: (p) => onGpus(p, "bytes"),
    rate: (p) => onGpus(p, "growth_bytes_per_second"),
    cell: (p) => {
      const [rate, tensors] = [COLUMNS.gpu.rate(p), onGpus(p, "allocated_bytes")];
      const gpus = `GPU ${p.gpu_memory.map((each) => each.gpu).join(", ")}`;
      return withNote(
        sizeOrBlank(COLUMNS.gpu.value(p)),
        p.gpu_memory.length && [
          gpus,
          tensors && ` · tensors ${format.size(tensors)}`,
          rate && [" · ", rising(format.growth(rate))],
        ],
      );
    },
  },
  objects: {
    title: "Objects",
    optional: true,
    value: owned,
    rate: (p) => p.owned_object_growth_bytes_per_second,
    cell: (p) => {
      const [rate, spilled] = [COLUMNS.objects.rate(p), p.owned_object_bytes.spilled];
      const facts = [spilled && `${format.size(spilled)} spilled`, rate && rising(format.growth(rate))];
      return withNote(sizeOrBlank(owned(p)), [facts[0], spilled && rate && " · ", facts[1]]);
    },
  },
  overflows: {
    title: "Overflows",
    optional: true,
    value: (p) => p.token_overflows ?? 0,
    rate: (p) => p.token_overflows_per_second,
    cell: (p, report) =>
      p.token_overflows && withNote(format.count(p.token_overflows), overflowPace(report, p)),
  },
};

const collator = new Intl.Collator("en", { numeric: true });

/** Returns the rows in a column's order, the highest first. Equal ones keep their order. */
export function ranked(rows, key, sign = 1) {
  const { value, rate = () => 0 } = COLUMNS[key];
  const compare = (a, b) =>
    key === "name" ? collator.compare(value(a), value(b)) : rate(a) - rate(b) || value(a) - value(b);
  return [...rows].sort((a, b) => sign * compare(b, a));
}

/** Returns what to ask the exporter, unless the report has the rows that the table needs. */
export function question(report, { filter, sort, descending, rows }) {
  const hasAll = report.processes.length >= report.process_count;
  if (!filter && (hasAll || (descending && rows === FIRST_ROWS && LED.includes(sort)))) return null;
  const order = descending ? {} : { ascending: "" };
  return `${new URLSearchParams({ find: filter.slice(0, 1000), sort, rows, ...order })}`;
}

/** The exporter understands a filter. This rough match serves once it no longer answers. */
function inTheReport(report, { filter, sort, descending }) {
  const text = filter.toLowerCase();
  const pid = text.match(/pid\W*(\d+)/)?.[1];
  const matches = (p) =>
    [p.group, p.actor_name, p.actor_id, `${p.pid}`]
      .map((name) => name.toLowerCase())
      .some((name) => name && (name.includes(text) || text.includes(name)));
  const rows = report.processes.filter((p) => (pid ? `${p.pid}` === pid : matches(p)));
  const count = filter ? rows.length : report.process_count;
  return { processes: ranked(rows, sort, descending ? 1 : -1), process_count: count };
}

function heading(key, column, { sort, descending }) {
  const order = key === sort ? (descending ? "descending" : "ascending") : null;
  return html(
    "th",
    { class: key, scope: "col", "aria-sort": order },
    column.value ? html("button", { "data-sort": key }, column.title) : column.title,
  );
}

function whyNoNames(report) {
  const unasked = report.raylets.filter((raylet) => !raylet.actor_names_known);
  const isAffected = (p) => p.actor_id && unasked.some((each) => each.node_id === p.node_id);
  if (!report.processes.some(isAffected)) return null;
  const spot = report.blind_spots.find(
    (each) => each.collector === "owned_objects" && each.reason !== "no_owner_metrics",
  );
  const why =
    report.collectors.owned_objects == null
      ? "The owned_objects collector is off."
      : spot
        ? `${spot.cause} ${spot.mend}`
        : "They come from Ray's dashboard: start Ray with it, or give its address as --ray.address.";
  return muted(`The names given to actors are unavailable. ${why}`);
}

export function table(report, view) {
  const clusterOf = format.clusterNames(report);
  const columns = Object.entries(COLUMNS).filter(
    ([, column]) => !column.optional || report.processes.some((p) => column.value(p)),
  );
  const answered = { ...report, ...(view.found || inTheReport(report, view)) };
  const [shown, count] = [answered.processes.slice(0, view.rows), answered.process_count];
  const rows = shown.map((process) =>
    html(
      "tr",
      { "data-pid": process.pid },
      columns.map(([key, { cell }]) =>
        html("td", { class: key }, cell(process, answered, clusterOf)),
      ),
    ),
  );
  const isComplete = view.found || report.processes.length >= report.process_count;
  const none = !view.filter
    ? "No Ray process or large process is here."
    : isComplete
      ? "No process on this node matches. It may have ended, or run on another node."
      : "Nothing matches among the rows that the page had when the exporter last answered.";
  return [
    html(
      "div",
      { class: "scroll" },
      html(
        "table",
        {},
        html(
          "thead",
          {},
          html(
            "tr",
            {},
            columns.map(([key, column]) => heading(key, column, view)),
          ),
        ),
        html("tbody", {}, rows),
      ),
    ),
    html(
      "p",
      { class: "foot" },
      muted(shown.length ? `${shown.length} of ${format.count(count)}.` : none),
      shown.length < count && html("button", { "data-more": "" }, "Show more"),
      whyNoNames(report),
    ),
  ];
}
