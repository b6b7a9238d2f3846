// Polls the exporter, keeps what the reader has chosen, and draws the page.

import { banner, ending } from "./banner.js";
import { html, update } from "./dom.js";
import * as format from "./format.js";
import { nodes } from "./nodes.js";
import { record } from "./record.js";
import { resources } from "./resources.js";
import { scopeCard } from "./scope.js";
import { FIRST_ROWS, MORE_ROWS, question, table } from "./table.js";

const REFRESH_MS = 5000;
const TIMEOUT_MS = 10000;
const END_TIMEOUT_MS = 60000;
const SEVERITIES = ["critical", "warning", null];

const byId = (id) => document.getElementById(id);
const view = {
  sort: "growth",
  descending: true,
  rows: FIRST_ROWS,
  seconds: 3600,
  width: 600,
  pointer: null,
  opened: new Set(), // the lists that show all they have
  found: null, // the exporter's last answer to the table's question
};
let report = null;
let scopes = [];
let answeredAt = null;
let timer = null;
let isAsking = false;
let isFinding = false;
let isWaitingForTheEnd = false;

async function get(path, timeout = TIMEOUT_MS) {
  // Not a bare relative URL: fetch refuses one when the page's address holds a password.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(timeout) });
  if (!response.ok) throw new RangeError(`HTTP ${response.status}`);
  return response.json();
}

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
const tableView = () => ({ ...view, filter: byId("filter").value.trim() });
const drawTable = () => update(byId("table"), table(report, tableView()));

/** Draws the table, from the exporter's answer where the report lacks the rows. */
async function fillTable() {
  if (!report || isFinding) return;
  isFinding = true;
  byId("table").ariaBusy = true;
  const wanted = () => !report.job?.has_ended && question(report, tableView());
  for (let asked; asked !== wanted(); ) {
    asked = wanted();
    view.found = asked && (await get(`processes.json?${asked}`).catch(() => null));
    drawTable();
  }
  byId("table").ariaBusy = isFinding = false;
}

function drawCards() {
  update(byId("cluster"), nodes(report, view));
  update(byId("resources"), resources(report, view));
  update(byId("record"), record(report, location.hash.slice(1)));
}

function showLinked() {
  if (!report) return;
  drawCards();
  document.querySelector(".linked")?.scrollIntoView({ block: "center" });
}

async function draw() {
  const isFirst = document.querySelector("main").hidden;
  const rank = (scope) => SEVERITIES.indexOf(scope.severity);
  const worstFirst = [...report.scopes].sort((a, b) => rank(a) - rank(b));
  scopes = [...worstFirst].sort((a, b) => (b.scope === "job") - (a.scope === "job"));
  const worst = worstFirst[0]?.severity ? worstFirst[0].headline : report.state !== "ok" && report.state;
  const urgent = report.job?.has_ended ? "Ended" : worst;
  const [isElsewhere, length] = [report.cluster?.is_only_submitter, report.cluster?.nodes.length];
  const place = isElsewhere ? `${length} node${length !== 1 ? "s" : ""}` : report.hostname;
  document.title = [urgent, place, "ray-memory-exporter"].filter(Boolean).join(" · ");
  document.querySelector("main").hidden = false;
  update(byId("hostname"), report.job?.program && `${report.job.program} on `, place);
  byId("processes").hidden = Boolean(isElsewhere);
  update(byId("version"), report.version);
  update(byId("updated"), `Updated ${format.clock(report.time)}`);
  update(byId("warnings"), banner(report, scopes[0]));
  drawScopes();
  drawCards();
  await fillTable();
  // The browser looked for the link's target before there was one.
  if (isFirst) showLinked();
}

function showProblem(problem) {
  document.body.classList.toggle("stale", Boolean(problem));
  byId("offline").hidden = !problem;
  if (!problem) return;
  document.title = `Not answering · ${report?.hostname ?? "ray-memory-exporter"}`;
  const age = answeredAt && format.duration(Date.now() / 1000 - answeredAt);
  const isGone = report?.job && /^no connection|^HTTP 502/.test(problem);
  update(
    byId("offline"),
    isGone
      ? [html("b", {}, "The job has ended"), ", or the connection to it is lost. "]
      : [html("b", {}, "The exporter is not answering"), ` (${problem}). `],
    age && `The figures below are from ${format.clock(report.time)}, ${age} ago. `,
    isGone ? ["For its report, run ", html("code", {}, "ray-memory-exporter report")] : "Still trying.",
  );
}

/** Returns what went wrong, if anything did. */
async function ask() {
  try {
    const answer = await get("status.json?leaders");
    if (!answer?.scopes) return "its reply is not a status report";
    if (!report?.job?.has_ended) [report, answeredAt] = [answer, Date.now() / 1000];
    return null;
  } catch (error) {
    if (error.name === "RangeError") return error.message;
    if (error.name === "SyntaxError") return "its reply is not JSON";
    return error.name === "TypeError" ? "no connection" : "timed out";
  }
}

/** Under `run` the exporter ends with the job, so a request must be waiting by then. */
async function waitForTheEnd() {
  isWaitingForTheEnd = true;
  let last = {};
  while (last && !last.job) last = await get("end.json", END_TIMEOUT_MS).catch(() => null);
  isWaitingForTheEnd = false;
  if (!last) return;
  report = last;
  showProblem(null);
  update(byId("ended"), ending(report));
  byId("ended").className = report.job.exit_status ? "critical" : "info";
  byId("ended").hidden = false;
  draw();
}

async function refresh() {
  clearTimeout(timer);
  if (isAsking || (document.hidden && report) || report?.job?.has_ended) return;
  isAsking = true;
  const problem = await ask();
  isAsking = false;
  if (report?.job?.has_ended) return;
  timer = setTimeout(refresh, REFRESH_MS);
  showProblem(problem);
  if (problem) return;
  if (report.job && !isWaitingForTheEnd) waitForTheEnd();
  draw();
}

function copy(button) {
  getSelection().selectAllChildren(button.previousSibling);
  // navigator.clipboard does not exist on plain HTTP, which is how most nodes are reached.
  if (document.execCommand("copy")) button.textContent = "Copied";
}

document.addEventListener("click", ({ target }) => {
  if (target.hash && target.hash === location.hash) showLinked();
  if (!(target instanceof HTMLButtonElement)) return;
  const { sort, range, open, list, filter } = target.dataset;
  if ("copy" in target.dataset) return copy(target);
  if ("more" in target.dataset) view.rows += MORE_ROWS;
  if (range) view.seconds = Number(range);
  if (open && !view.opened.delete(open)) view.opened.add(open);
  if (sort) {
    view.descending = sort === view.sort ? !view.descending : sort !== "name";
    view.sort = sort;
  }
  if (list) {
    Object.assign(view, { sort: list, descending: true, rows: FIRST_ROWS });
    byId("filter").value = filter;
    byId("processes").scrollIntoView();
  }
  drawScopes();
  drawCards();
  fillTable();
});

byId("filter").addEventListener("input", () => {
  view.rows = FIRST_ROWS;
  fillTable();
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

addEventListener("pageshow", () => setTimeout(fillTable));
addEventListener("hashchange", showLinked);
addEventListener("resize", drawScopes);
document.addEventListener("visibilitychange", refresh);
refresh();
