// Figures and names as people read them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

export function size(bytes) {
  let [value, unit] = [Math.abs(bytes), 0];
  for (; value >= 1023.5 && unit < UNITS.length - 1; unit++) value /= 1024;
  const decimals = unit === 0 || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
  return `${bytes < 0 ? "−" : ""}${value.toFixed(decimals)}\u00a0${UNITS[unit]}`;
}

/** In the unit of time that the exporter's notices use. */
export const growth = (rate) =>
  rate * 60 >= 5 * 2 ** 20 ? `+${size(rate * 60)}/min` : `+${size(rate * 3600)}/h`;

export const warnedPhase = ({ alerts, phases = [] }) =>
  phases.find((phase) => alerts.some((alert) => alert.method === phase.method));

/** A resource's growth. Under a leak's warning, it is the one that gives the time left. */
export const rateOf = (resource) =>
  ((!warnedPhase(resource) && resource.exhaustion) || resource).growth_bytes_per_second;

const MEASURING_SECONDS = 120;

/** For what shows no growth. At first, that may only mean that it is too early to tell. */
export function noGrowth(report, { history_bytes: history }) {
  const since = report.history_times[history.findIndex((bytes) => bytes != null)];
  return report.time - since >= MEASURING_SECONDS ? "none" : "measuring";
}

export function duration(seconds) {
  if (seconds < 90) return `${Math.max(0, Math.round(seconds))}\u00a0s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)}\u00a0min`;
  if (seconds < 48 * 3600) return `${(seconds / 3600).toFixed(1)}\u00a0h`;
  return `${(seconds / 86400).toFixed(1)}\u00a0days`;
}

export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "?");

export const clock = (time, withSeconds = true) =>
  new Date(time * 1000).toLocaleTimeString("en-GB", {
    timeStyle: withSeconds ? "medium" : "short",
  });

export const day = (time) =>
  new Date(time * 1000).toLocaleDateString("en-GB", { day: "numeric", month: "short" });

export const count = (number) => number.toLocaleString("en");

export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export const groupKey = (row) => JSON.stringify([row.scope, row.ray_session, row.role, row.group]);

export const groupName = (row) => (row.role === "object_store" ? "object store" : row.group);

export const processName = (process) =>
  `${process.group}${process.actor_name && ` “${process.actor_name}”`} (pid\u00a0${process.pid})`;

export const scopeName = (scope) =>
  scope.ray_pod ? `pod ${scope.ray_namespace}/${scope.ray_pod}` : scope.scope;

/** Returns a function that tells a row's cluster, where the node has more than one. */
export function clusterNames(report) {
  const sessions = new Set([...report.groups, ...report.raylets].map((row) => row.ray_session));
  const sorted = [...sessions].filter(Boolean).sort();
  return (row) =>
    sorted.length > 1 && row.ray_session ? `cluster ${sorted.indexOf(row.ray_session) + 1}` : "";
}

/** The time left as the exporter words it. There is one only while a warning stands. */
export function timeLeft({ exhaustion }) {
  const left = `${exhaustion.time_left} left`;
  return left[0].toUpperCase() + left.slice(1);
}
