// Polls the exporter, keeps what the reader has chosen, and draws the page.

import { banner } from "./banner.js";
import { html, update } from "./dom.js";
import * as format from "./format.js";
import { record } from "./record.js";
import { resources } from "./resources.js";
import { scopeCard } from "./scope.js";
import { FIRST_ROWS, MORE_ROWS, table } from "./table.js";

const REFRESH_MS = 5000;
const TIMEOUT_MS = 10000;
const SEVERITIES = ["critical", "warning", null];
// Not a bare relative URL: fetch refuses one when the page's address holds a password.
const SOURCE = new URL("status.json", location.origin + location.pathname);

const byId = (id) => document.getElementById(id);
const view = {
  sort: "growth",
  descending: true,
  rows: FIRST_ROWS,
  seconds: 3600,
  width: 600,
  pointer: null,
};
let report = null;
let scopes = [];
let answeredAt = null;
let timer = null;
let isAsking = false;

function drawScopes() {
  const draw = () =>
    update(
      byId("scopes"),
      scopes.map((scope) => scopeCard(report, scope, view)),
    );
  draw();
  const width = document.querySelector(".chart")?.clientWidth;
  if (width && width !== view.width) {
    view.width = width;
    draw();
  }
}

// The box itself holds the filter, since a browser refills it after Back without any event.
const drawTable = () =>
  report && update(byId("table"), table(report, { ...view, filter: byId("filter").value }));

function draw() {
  const rank = (scope) => SEVERITIES.indexOf(scope.severity);
  scopes = [...report.scopes].sort((a, b) => rank(a) - rank(b));
  const urgent = scopes[0]?.severity && scopes[0].headline;
  document.title = [urgent, report.hostname, "ray-memory-exporter"].filter(Boolean).join(" · ");
  document.querySelector("main").hidden = false;
  update(byId("hostname"), report.hostname);
  update(byId("version"), report.version);
  update(byId("updated"), `Updated ${format.clock(report.time)}`);
  update(byId("warnings"), banner(report));
  drawScopes();
  drawTable();
  update(byId("resources"), resources(report));
  update(byId("record"), record(report));
}

function showProblem(problem) {
  document.body.classList.toggle("stale", Boolean(problem));
  byId("offline").hidden = !problem;
  if (!problem) return;
  document.title = `Not answering · ${report?.hostname ?? "ray-memory-exporter"}`;
  const age = answeredAt && format.duration(Date.now() / 1000 - answeredAt);
  update(
    byId("offline"),
    html("b", {}, "The exporter is not answering"),
    ` (${problem}). `,
    age && `The figures below are from ${format.clock(report.time)}, ${age} ago. `,
    "Still trying.",
  );
}

/** Returns what went wrong, if anything did. */
async function ask() {
  try {
    const response = await fetch(SOURCE, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!response.ok) return `HTTP ${response.status}`;
    const answer = await response.json();
    if (!answer?.scopes) return "its reply is not a status report";
    [report, answeredAt] = [answer, Date.now() / 1000];
    return null;
  } catch (error) {
    if (error.name === "SyntaxError") return "its reply is not JSON";
    return error.name === "TypeError" ? "no connection" : "timed out";
  }
}

async function refresh() {
  clearTimeout(timer);
  if (isAsking || (document.hidden && report)) return;
  isAsking = true;
  const problem = await ask();
  isAsking = false;
  timer = setTimeout(refresh, REFRESH_MS);
  showProblem(problem);
  if (!problem) draw();
}

function copy(button) {
  getSelection().selectAllChildren(button.previousSibling);
  // navigator.clipboard does not exist on plain HTTP, which is how most nodes are reached.
  if (document.execCommand("copy")) button.textContent = "Copied";
}

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLButtonElement)) return;
  const { sort, range } = target.dataset;
  if ("copy" in target.dataset) return copy(target);
  if ("more" in target.dataset) view.rows += MORE_ROWS;
  if (range) view.seconds = Number(range);
  if (sort) {
    view.descending = sort === view.sort ? !view.descending : sort !== "name";
    view.sort = sort;
  }
  drawScopes();
  drawTable();
});

byId("filter").addEventListener("input", () => {
  view.rows = FIRST_ROWS;
  drawTable();
});

for (const type of ["pointermove", "pointerleave"]) {
  byId("scopes").addEventListener(type, ({ target, clientX }) => {
    const chart = target.closest(".chart");
    if (!chart && !view.pointer) return;
    view.pointer = chart && {
      scope: chart.dataset.scope,
      x: clientX - chart.getBoundingClientRect().x,
    };
    drawScopes();
  });
}

addEventListener("pageshow", () => setTimeout(drawTable));
addEventListener("resize", drawScopes);
document.addEventListener("visibilitychange", refresh);
refresh();
