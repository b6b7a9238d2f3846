// The table of actors and other processes.

import { sparkline } from "./chart.js";
import { html, muted, wrappable } from "./dom.js";
import * as format from "./format.js";

export const FIRST_ROWS = 12;
export const MORE_ROWS = 100;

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

// An optional column is left out while no row has a value for it.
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
    value: (p) => p.growth_bytes_per_second ?? 0,
    cell: (p, report) =>
      p.growth_bytes_per_second
        ? html("span", { class: "rising" }, format.growth(p.growth_bytes_per_second))
        : muted(format.noGrowth(report, p)),
  },
  trend: {
    title: "Last 10 min",
    cell: (p, report) => sparkline(report, p.history_bytes, p.growth_bytes_per_second),
  },
  peak: { title: "1-min peak", value: (p) => p.peak_bytes, cell: (p) => format.size(p.peak_bytes) },
  gpu: {
    title: "GPU",
    optional: true,
    value: (p) => format.sum(p.gpu_memory.map((each) => each.bytes)),
    cell: (p) => {
      const rate = format.sum(p.gpu_memory.map((each) => each.growth_bytes_per_second));
      const tensors = format.sum(p.gpu_memory.map((each) => each.allocated_bytes));
      const gpus = `GPU ${p.gpu_memory.map((each) => each.gpu).join(", ")}`;
      return withNote(
        sizeOrBlank(COLUMNS.gpu.value(p)),
        p.gpu_memory.length && [gpus, tensors && ` · tensors ${format.size(tensors)}`, rate && ` · ${format.growth(rate)}`],
      );
    },
  },
  objects: {
    title: "Objects",
    optional: true,
    value: (p) => format.sum(Object.values(p.owned_object_bytes)),
    cell: (p) =>
      withNote(
        sizeOrBlank(COLUMNS.objects.value(p)),
        p.owned_object_bytes.spilled && `${format.size(p.owned_object_bytes.spilled)} spilled`,
      ),
  },
  overflows: {
    title: "Overflows",
    optional: true,
    value: (p) => p.token_overflows ?? 0,
    cell: (p) => p.token_overflows && format.count(p.token_overflows),
  },
};

const collator = new Intl.Collator("en", { numeric: true });

/** Takes a process as notices name it, too: `Env (pid 1002, actor 1a2b3c4d)`. */
function matches(process, words) {
  const { group, actor_name, role, scope, pid, rank, actor_id } = process;
  const text = `${group} ${actor_name} ${role} ${scope} pid ${pid}`.toLowerCase();
  return words.every((word, index) => {
    if (words[index - 1] === "pid") return String(pid).startsWith(word);
    if (words[index - 1] === "rank") return rank === word;
    return text.includes(word) || actor_id.startsWith(word) || (word === "rank" && rank);
  });
}

function select(report, { filter, sort, descending }) {
  const words = filter.toLowerCase().match(/[^\s(),:=·“”"]+/g) ?? [];
  const isNamed = (process) => words.includes(String(process.pid));
  const { value } = COLUMNS[sort];
  const compare = sort === "name" ? collator.compare : (a, b) => a - b;
  return report.processes // Largest first, which the sort keeps among equals.
    .filter((process) => matches(process, words))
    .sort((a, b) => isNamed(b) - isNamed(a) || (descending ? -1 : 1) * compare(value(a), value(b)));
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
  const matching = select(report, view);
  const shown = matching.slice(0, view.rows);
  const rows = shown.map((process) =>
    html(
      "tr",
      { "data-pid": process.pid },
      columns.map(([key, { cell }]) =>
        html("td", { class: key }, cell(process, report, clusterOf)),
      ),
    ),
  );
  const omitted = format.sum(report.scopes.map((scope) => scope.omitted_processes));
  const none = view.filter
    ? "Nothing matches the filter."
    : "No Ray process or large process is here.";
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
      muted(shown.length ? `${shown.length} of ${format.count(matching.length)}.` : none),
      shown.length < matching.length && html("button", { "data-more": "" }, "Show more"),
      omitted > 0 &&
        muted(
          `${format.count(omitted)} more count only in their groups; `,
          html("code", {}, "--max-processes"),
          " sets the cap.",
        ),
      whyNoNames(report),
    ),
  ];
}
