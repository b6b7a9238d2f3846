// Runs panels' transformations, matchers and formats through Grafana's own @grafana/data.
// In: panels, each with Prometheus's `answers` to its targets. Out: each one's contents as text.
const assert = require("node:assert");
const { JSDOM } = require("jsdom");

const { window } = new JSDOM("", { url: "http://localhost" });
for (const name of ["window", "document", "navigator", "localStorage"]) {
  Object.defineProperty(globalThis, name, { value: window[name], configurable: true });
}
console.info = () => {}; // A dependency greets on standard output.
const data = require("@grafana/data");
const { lastValueFrom } = require("rxjs");

data.standardTransformersRegistry.setInit(() =>
  [...new Set(Object.values(data.standardTransformers))].map((transformation) => ({
    id: transformation.id,
    name: transformation.name,
    transformation,
  })),
);
const theme = data.createTheme();
const units = new Set(data.getValueFormats().flatMap((kind) => kind.submenu.map((u) => u.value)));

// The shape in which Grafana's Prometheus data source hands over a query in table format.
function toFrame(refId, answer, alone) {
  const labels = [...new Set(answer.flatMap((series) => Object.keys(series.metric)))];
  const field = (name, type, get) => ({ name, type, values: answer.map(get) });
  const fields = [
    field("Time", "time", (series) => 1000 * series.value[0]),
    ...labels.map((label) => field(label, "string", (series) => series.metric[label] ?? "")),
    field(alone ? "Value" : `Value #${refId}`, "number", (series) => Number(series.value[1])),
  ];
  return data.toDataFrame({ refId, fields });
}

async function rows(panel) {
  const alone = panel.targets.length === 1;
  const frames = panel.targets.map((t, index) => toFrame(t.refId, panel.answers[index], alone));
  const result = await lastValueFrom(data.transformDataFrame(panel.transformations, frames));
  assert.equal(result.length, 1, `${panel.title} did not merge into one table`);
  const [frame] = result;
  for (const field of frame.fields) {
    field.config = { ...panel.fieldConfig.defaults, ...field.config };
    for (const { matcher, properties } of panel.fieldConfig.overrides) {
      if (data.fieldMatchers.get(matcher.id).get(matcher.options)(field, frame, result)) {
        properties.forEach(({ id, value }) => (field.config[id] = value));
      }
    }
    assert(units.has(field.config.unit), `${panel.title}: ${field.config.unit}`);
    field.display = data.getDisplayProcessor({ field, theme });
  }
  return Array.from({ length: frame.length }, (_, rowIndex) => {
    const linkable = data.getFieldDisplayValuesProxy({ frame, rowIndex });
    for (const { url } of frame.fields.flatMap((field) => field.config.links ?? [])) {
      for (const [, name] of url.matchAll(/__data\.fields\.(\w+)/g)) {
        const label = frame.fields.find((field) => field.name === name).values[rowIndex];
        if (label) assert.equal(`${linkable[name]}`, label, `${panel.title}: link by ${name}`);
      }
    }
    const cells = frame.fields.map((field) => [
      data.getFieldDisplayName(field, frame),
      data.formattedValueToString(field.display(field.values[rowIndex])),
    ]);
    return Object.fromEntries(cells);
  });
}

function checkEmptyState({ title, fieldConfig, options: { reduceOptions } }) {
  const [{ display }] = data.getFieldDisplayValues({ data: [], fieldConfig, reduceOptions, theme });
  assert.equal(display.text, fieldConfig.defaults.noValue, title);
  assert.equal(display.color, theme.visualization.getColorByName("text"), title);
}

function figures({ targets: [{ legendFormat }], answers: [answer], fieldConfig }) {
  const field = { type: "number", config: fieldConfig.defaults };
  const display = data.getDisplayProcessor({ field, theme });
  return answer.map(({ metric, value }) => [
    legendFormat.replace(/\{\{(\w+)\}\}/g, (_, label) => metric[label] ?? ""),
    data.formattedValueToString(display(Number(value[1]))),
  ]);
}

(async () => {
  const tables = {};
  for (const panel of JSON.parse(require("node:fs").readFileSync(0, "utf8"))) {
    assert(units.has(panel.fieldConfig.defaults.unit), `${panel.title}: unknown unit`);
    if (panel.type === "stat") checkEmptyState(panel);
    tables[panel.title] = panel.type === "table" ? await rows(panel) : figures(panel);
  }
  console.log(JSON.stringify(tables));
})();
