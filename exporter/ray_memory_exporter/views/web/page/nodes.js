// The nodes of a job that `run` watches on a cluster, worst first.

import { card, html, item, meter, muted, note, wrappable } from "./dom.js";
import * as format from "./format.js";
import { folded } from "./resources.js";

const MOST_NODES = 8;
const LATE_SECONDS = 60;
const STATES = { dead: "Dead", unwatched: "Not watched" };

function nodeItem(node) {
  const { used_bytes: used, limit_bytes: limit, seconds_left: left, grower, largest } = node;
  const hasFigures = used != null && limit;
  const who = grower
    ? [wrappable(grower.group), " ", html("span", { class: "rising" }, format.growth(grower.growth_bytes_per_second))]
    : largest && [wrappable(largest.group), ` holds the most, ${format.size(largest.memory_bytes)}`];
  const state = STATES[node.state] ?? (left != null && `${format.duration(left)} left`);
  return item(
    [html("b", {}, node.name), " ", html("b", { class: `state ${node.severity ?? ""}` }, state)],
    hasFigures && `${format.size(used)} of ${format.size(limit)}`,
    hasFigures && meter(used / limit, node, node.kill_threshold_bytes / limit),
    node.note && html("p", {}, node.note),
    note(who, node.age_seconds > LATE_SECONDS && muted(` · as of ${format.duration(node.age_seconds)} ago`)),
  );
}

export const nodes = ({ cluster }, view) =>
  cluster &&
  card("nodes", "The job's nodes", folded(view, "nodes", cluster.nodes.map(nodeItem), MOST_NODES, "li"));
