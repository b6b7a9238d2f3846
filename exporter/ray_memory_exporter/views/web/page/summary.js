// The page that a run leaves. run/page.py decides what it says, and puts that in the file.

import { plot, sparkline } from "./chart.js";
import { card, html, item, meter, muted, note, update, wrappable } from "./dom.js";
import * as format from "./format.js";

const END_SECONDS = 300;
const FIRST_NODES = 8;
const FAR_BELOW = 0.3; // of the limit. Drawn to the same scale, the classes would be slivers.
const LAYER_NAMES = { unattributed: "outside the job", gpu_cache: "PyTorch's cache" };

const summary = JSON.parse(document.getElementById("summary").textContent);
for (const curve of summary.nodes.flatMap((node) => node.curves)) {
  const inBytes = (mebibytes) => mebibytes.map((each) => each * 2 ** 20);
  curve.used_bytes = inBytes(curve.used);
  for (const layer of curve.layers) layer.bytes = inBytes(layer.sizes);
}
const view = { node: 0, isAtTheEnd: false, hasAllNodes: false, width: 600, pointer: null };

const sizeOrNothing = (bytes, sign = "") => bytes > 0 && sign + format.size(bytes);
const rising = (text) => text && html("span", { class: "rising" }, text);
const button = (choice, isPressed, ...text) =>
  html("button", { "data-choice": JSON.stringify(choice), "aria-pressed": isPressed }, text);

/** Shows as code what the exporter's sentences put between backticks. */
const prose = (text) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html("code", {}, part) : part));

/** Takes [label, text] pairs. A label that repeats is shown once. */
const labelled = (pairs, isCode = () => false) =>
  html(
    "dl",
    { class: "labelled" },
    pairs.map(([label, text], index) => [
      html("dt", {}, label !== pairs[index - 1]?.[0] && label),
      html("dd", {}, isCode(label) ? html("code", {}, text) : prose(text)),
    ]),
  );

const leak = ({ text, lines, code }) =>
  html(
    "div",
    { class: "capture" },
    text,
    labelled(lines, (label) => code.includes(label)),
  );

function seriesOf(curve, node) {
  const isNear = (time) => !view.isAtTheEnd || time >= curve.times.at(-1) - END_SECONDS;
  const cut = (values) => values.filter((_, index) => isNear(curve.times[index]));
  const isFarBelow = !(Math.max(...curve.used_bytes) > FAR_BELOW * (curve.limit_bytes || NaN));
  const layers = curve.layers
    .filter((layer) => !(isFarBelow && layer.role === "unattributed"))
    .map((layer) => ({
      key: layer.group || layer.role,
      name: layer.group ? format.groupName(layer) : LAYER_NAMES[layer.role],
      values: cut(layer.bytes),
      isBlamed: layer.group === summary.blamed && curve === node.curves[0],
      isGrey: layer.role === "unattributed",
      isSpare: layer.role === "gpu_cache",
    }));
  // With so much room, what else the machine holds does not matter, and would hide the job.
  const isJobAlone = layers.length < curve.layers.length;
  const totals = cut(curve.used_bytes).map((bytes, index) =>
    isJobAlone ? format.sum(layers.map((layer) => layer.values[index])) : bytes,
  );
  const unknown = { key: "", name: "classes not kept", values: totals, isGrey: true };
  const where = summary.nodes.length > 1 ? ` on ${node.name}` : "";
  return {
    id: curve.gpu ?? "host",
    palette: "classes",
    about: `${curve.gpu == null ? "Host memory" : `GPU ${curve.gpu}`}${where}, by class`,
    limit: curve.limit_bytes,
    limitName: curve.gpu == null ? "kill threshold" : "capacity",
    isFarBelow,
    times: cut(curve.times),
    totals,
    layers: layers.length ? layers : [unknown],
    marks: curve.marks,
  };
}

function overTime(curve, node) {
  const series = seriesOf(curve, node);
  const pointer = view.pointer?.id === series.id ? view.pointer.x : null;
  const ranges = curve.times.at(-1) - curve.times[0] > 3 * END_SECONDS && [
    button({ isAtTheEnd: false }, !view.isAtTheEnd, "All"),
    button({ isAtTheEnd: true }, view.isAtTheEnd, `Last ${format.duration(END_SECONDS)}`),
  ];
  return html(
    "div",
    { class: "over-time" },
    html(
      "div",
      { class: "bar" },
      html("h2", {}, series.about),
      ranges && html("div", { class: "ranges" }, ranges),
    ),
    plot(series, { width: view.width, pointer }),
  );
}

function answer() {
  const node = summary.nodes[view.node];
  return html(
    "section",
    { class: `card scope ${summary.severity ?? ""}` },
    html(
      "div",
      { class: "verdict" },
      summary.outcome && html("p", { class: "muted" }, summary.outcome),
      html("h2", {}, summary.headline),
      summary.reasons.map((text) => html("p", {}, prose(text))),
    ),
    summary.leaks.map(leak),
    summary.advice.length > 0 &&
      html("div", { class: "advice" }, labelled(summary.advice.map((text) => ["Try", text]))),
    node?.curves.map((curve) => overTime(curve, node)),
    summary.lacks.length > 0 && html("p", { class: "lacks" }, summary.lacks.join(" ")),
  );
}

/** `columns` maps each heading to what gives a row's cell. One with no content is left out. */
function table(id, title, rows, columns, foot) {
  const shown = Object.entries(columns).filter(([, cell]) => rows.some(cell));
  const cells = (tag, content) =>
    shown.map((column, index) =>
      index
        ? html(tag, {}, content(column))
        : html(tag, { class: "name" }, html("div", {}, content(column))),
    );
  const head = cells("th", ([heading]) => heading);
  const body = rows.map((row) => html("tr", {}, ...cells("td", ([, cell]) => cell(row))));
  return (
    rows.length > 0 &&
    html(
      "section",
      { class: "card", id },
      html("h2", {}, title),
      html("div", { class: "scroll" }, html("table", {}, html("tr", {}, head), body)),
      foot && html("div", { class: "foot muted" }, foot),
    )
  );
}

const more = (name) => summary.omitted[name] > 0 && `The report has ${summary.omitted[name]} more.`;

function nodes() {
  const rows = summary.nodes.slice(0, view.hasAllNodes ? Infinity : FIRST_NODES);
  const host = (node) => node.curves.find((curve) => curve.gpu == null);
  const fullness = (node) => Math.max(...host(node).used_bytes) / host(node).limit_bytes;
  const hasLimit = (node) => host(node)?.limit_bytes > 0;
  const name = (node) => {
    const index = summary.nodes.indexOf(node);
    return [
      node.curves.length ? button({ node: index }, index === view.node, node.name) : node.name,
      node.trouble && [" ", html("b", { class: node.severity }, node.trouble)],
      note(node.note),
    ];
  };
  const trend = ({ times, used_bytes: used, limit_bytes: limit }, isRising) =>
    sparkline({ history_times: times }, used, isRising, Infinity, limit / 2);
  return table(
    "nodes",
    `${format.count(summary.nodes.length)} nodes`,
    rows,
    {
      Node: name,
      "Over time": (node) => host(node) && trend(host(node), node.trouble),
      "Job's peak": (node) => sizeOrNothing(node.peak_bytes),
      "Of the kill threshold": (node) => hasLimit(node) && format.percent(fullness(node), 1),
      " ": (node) => hasLimit(node) && meter(fullness(node), node),
    },
    rows.length < summary.nodes.length && button({ hasAllNodes: true }, null, "Show all"),
  );
}

const methods = () =>
  table(
    "methods",
    "The most that a call added",
    summary.methods,
    {
      Method: (row) => [
        row.group && muted(wrappable(row.group), ".", html("wbr")),
        html("b", {}, row.method),
      ],
      Calls: (row) => format.count(row.calls),
      Host: (row) => row.rise_bytes > 0 && rise(row.rise_bytes, row.growth_bytes),
      GPU: (row) => row.gpu_rise_bytes > 0 && rise(row.gpu_rise_bytes, row.gpu_growth),
    },
    more("methods"),
  );

const rise = (bytes, growth) => [
  `+${format.size(bytes)}`,
  growth > 0 && note(rising(`${format.size(growth)} more each time`)),
];

const groups = () =>
  table(
    "groups",
    "Classes",
    summary.groups,
    {
      Class: (row) => [
        html(row.role === "system" ? "span" : "b", {}, wrappable(format.groupName(row))),
        row.processes > 1 && muted(` ×${format.count(row.processes)}`),
      ],
      Peak: (row) => format.size(row.peak_bytes),
      Growth: (row) => row.growth > 0 && rising(format.growth(row.growth)),
      GPU: (row) => sizeOrNothing(row.gpu_peak_bytes),
      "Token overflows": (row) => row.token_overflows > 0 && format.count(row.token_overflows),
    },
    more("groups"),
  );

const gpu = (row) =>
  item(
    [html("b", {}, `${row.name} `), muted(row.model)],
    `${format.size(row.peak_bytes)} of ${format.size(row.capacity_bytes)}`,
    meter(row.peak_bytes / row.capacity_bytes, row),
    note(row.detail),
  );

const notice = ({ time, severity, title, text, lines }) =>
  item(
    html("b", { class: severity }, title),
    muted(format.day(time), " ", format.clock(time)),
    html("p", {}, text),
    lines.map((line) => html("small", { class: "spaced" }, line)),
  );

function page() {
  const withMore = (name, draw) =>
    [...summary[name].map(draw), more(name) && html("li", {}, muted(more(name)))].filter(Boolean);
  const style = { dateStyle: "medium", timeStyle: "long" };
  const { program, place, time, version, facts } = summary;
  return [
    html(
      "header",
      {},
      html("h1", {}, program, " ", note(place)),
      muted(time > 0 && new Date(time * 1000).toLocaleString("en-GB", style)),
    ),
    html(
      "main",
      {},
      answer(),
      html(
        "div",
        { class: "cards" },
        summary.nodes.length > 1 && nodes(),
        methods(),
        groups(),
        card("gpus", "GPUs at their fullest", withMore("gpus", gpu)),
        facts.length > 0 &&
          html("section", { class: "card" }, html("h2", {}, "Details"), labelled(facts)),
        card(
          "findings",
          "Of the whole run",
          summary.findings.map((text) => html("li", {}, prose(text))),
        ),
        card("notices", "What was said", withMore("notices", notice)),
      ),
      note(`Made by ${version}. It holds no argument of the job's, and none of its output.`),
    ),
  ];
}

const root = html("div");

function draw() {
  update(root, page());
  const width = document.querySelector(".chart")?.clientWidth;
  if (width && width !== view.width) {
    view.width = width;
    update(root, page());
  }
}

document.addEventListener("click", ({ target }) => {
  const choice = JSON.parse(target.closest("[data-choice]")?.dataset.choice ?? "null");
  if (!choice) return;
  Object.assign(view, choice);
  draw();
  if ("node" in choice) document.querySelector(".over-time").scrollIntoView({ block: "nearest" });
});

for (const type of ["pointermove", "pointerleave"]) {
  root.addEventListener(type, ({ target, clientX }) => {
    const chart = target.closest(".chart");
    if (!chart && !view.pointer) return;
    const left = chart?.getBoundingClientRect().x;
    view.pointer = chart && { id: chart.dataset.scope, x: clientX - left };
    draw();
  });
}

addEventListener("resize", draw);
document.body.append(root);
draw();
document.getElementById("plain").remove();
