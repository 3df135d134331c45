// Connects the page's controls to a Plotly figure. explorer.py builds the data.
"use strict";

const MAX_SVG_POINTS = 2000;
const MAX_MATCHES = 200;
const MAX_LABELED_MATCHES = 10;
const MAX_TOOLTIP_COLUMNS = 12;
const INK = "#1f2937";

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const plot = getElement("plot");
const allRows = data.ids.map((_, row) => row);
const hasProjected = data.referenceCount < allRows.length;
const normalizeText = (text) => text.normalize("NFC").toLowerCase();
const searchKeys = data.ids.map(normalizeText);
const axes = data.axes.map((axis, index) => ({ ...axis, index, values: decodeValues(axis.values) }));
const emptyAxis = { label: "", values: new Float64Array(allRows.length) };
let matches = [];

function decodeValues(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return Float64Array.from(new Float32Array(bytes.buffer), (value) => value * data.scale);
}

// Plotly interprets tags, entities, %{templates} and $TeX$ in every string that it displays.
function escapeLabel(text) {
  const characters = [...text];
  if (characters.length > 40) characters.splice(20, characters.length - 39, "…");
  return characters.join("").replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);
}

const getShortLabel = (axis) => axis.label.replace(/ of .*/, ")");
const getColorColumn = () => data.columns[getElement("color").value];

// One panel of three axes, or up to two panels of two.
function getPanels() {
  const [x, y, z] = ["x", "y", "z"].map((id) => axes[getElement(id).value]);
  if (z && getElement("view").value === "3d") return [[x, y, z]];
  return [[x ?? emptyAxis, y ?? emptyAxis], ...(z ? [[x, z]] : [])];
}

// The rows, legend entry and marker of each set of points that has one style.
function splitByColor(rows, column) {
  if (!column) return [{ rows, marker: { color: data.colors.point } }];
  if (column.groups) {
    const members = Object.groupBy(rows, (row) => column.groupCodes[column.codes[row]]);
    return Object.entries(members).map(([code, rows]) => {
      const { name, ...marker } = column.groups[code];
      return { name, rows, marker, rank: Number(code) };
    });
  }
  const getNumber = (row) => column.numbers[column.codes[row]];
  const { missing, present } = Object.groupBy(rows, (row) =>
    getNumber(row) === null ? "missing" : "present",
  );
  return [
    { name: "(no value)", rows: missing, marker: { color: data.colors.missing } },
    { rows: present, marker: { color: present?.map(getNumber), coloraxis: "coloraxis" } },
  ].filter((series) => series.rows);
}

function buildSeries(size) {
  const column = getColorColumn();
  const opacity = Math.min(0.9, Math.max(0.4, 4 / allRows.length ** 0.2));
  const reference = splitByColor(allRows.slice(0, data.referenceCount), column);
  const projected = hasProjected ? splitByColor(allRows.slice(data.referenceCount), column) : [];
  // Missing values, then the largest groups, are drawn first, so that they hide no small group.
  const isMissing = (series) => series.marker.color === data.colors.missing;
  reference.sort((a, b) => isMissing(b) - isMissing(a) || b.rows.length - a.rows.length);
  for (const series of reference) {
    Object.assign(series.marker, { size, opacity: hasProjected ? opacity / 2 : opacity });
    if (hasProjected) series.name ??= "Reference";
  }
  for (const series of projected) {
    const line = { color: INK, width: size > 4 ? 1 : 0 };
    if (!column) series.marker.color = "#e69f00";
    Object.assign(series.marker, { size: size * 1.2, symbol: "diamond", line });
    series.name = series.name === undefined ? "New objects" : `${series.name} (new)`;
    series.rank = 100 + (series.rank ?? 0);
  }
  return [...reference, ...projected];
}

function buildTrace(rows, panel, panelIndex) {
  const [x, y, z] = panel.map((axis) => Float64Array.from(rows, (row) => axis.values[row]));
  const trace = { x, y, mode: "markers", hoverinfo: "none", showlegend: false, meta: { rows } };
  if (z) return { ...trace, z, type: "scatter3d" };
  const type = allRows.length > MAX_SVG_POINTS ? "scattergl" : "scatter";
  return { ...trace, type, ...getAxisReferences(panelIndex, "axis") };
}

function getAxisReferences(panelIndex, key) {
  const suffix = panelIndex ? panelIndex + 1 : "";
  return { [`x${key}`]: `x${suffix}`, [`y${key}`]: `y${suffix}` };
}

function buildAxis(axis) {
  const color = axis.isNegative ? data.colors.negative : INK;
  return {
    title: { text: axis.label, font: { color, size: 13 }, standoff: 8 },
    showticklabels: axis !== emptyAxis,
    showline: true,
    linecolor: color,
    gridcolor: axis.isNegative ? "#f9dfda" : "#eef0f3",
    zerolinecolor: "#d1d5db",
    exponentformat: "e",
    automargin: true,
    uirevision: axis.label,
  };
}

// The traces and annotations of the biplot arrows and of the search results in one panel.
function buildOverlays(panel, panelIndex, size) {
  const is3d = panel.length === 3;
  const annotate = ([x, y, z], text, style) => ({
    ...{ x, y, text: escapeLabel(text), font: { color: INK, size: 12 }, ...style },
    ...(is3d ? { z } : getAxisReferences(panelIndex, "ref")),
  });
  const getPoint = (row) => panel.map((axis) => axis.values[row]);
  const annotations = matches
    .slice(0, MAX_LABELED_MATCHES)
    .map((row) => annotate(getPoint(row), data.ids[row], { bgcolor: "#fff", arrowwidth: 1 }));
  const traces = [];
  if (matches.length) {
    const marker = { symbol: "circle-open", size: size + 10, color: "#000", line: { width: 2 } };
    traces.push({ ...buildTrace(matches, panel, panelIndex), marker });
  }
  if (!data.arrows.length) return { traces, annotations };
  const radius = allRows.reduce((max, row) => Math.max(max, Math.hypot(...getPoint(row))), 0);
  for (const [name, scores] of data.arrows) {
    const tip = panel.map((axis) => radius * (scores[axis.index] ?? 0));
    const [x, y, z] = tip.map((value) => [0, value]);
    const marker = is3d
      ? { size: [0, 5], color: INK }
      : { size: [0, 10], color: INK, opacity: 1, symbol: "arrow", angleref: "previous" };
    traces.push({
      ...{ x, y, marker, mode: "lines+markers", line: { color: INK, width: is3d ? 3 : 1.2 } },
      ...{ hoverinfo: "skip", showlegend: false },
      ...(is3d ? { z, type: "scatter3d" } : getAxisReferences(panelIndex, "axis")),
    });
    const yanchor = tip[1] < 0 ? "top" : "bottom";
    annotations.push(annotate(tip, name, { showarrow: false, yanchor }));
  }
  return { traces, annotations };
}

function buildLayout(panels, annotations) {
  const column = getColorColumn();
  const title = { text: escapeLabel(column?.name ?? "") };
  const layout = {
    margin: { l: 60, r: 20, t: 36, b: 50 },
    font: { family: "system-ui, sans-serif", color: INK },
    hovermode: "closest",
    uirevision: "constant",
    showlegend: true,
    legend: { itemsizing: "constant", tracegroupgap: 0, uirevision: getElement("color").value },
    coloraxis: { colorscale: "Viridis", colorbar: { title, thickness: 14, len: 0.7, y: 0.35 } },
  };
  if (column?.groups) layout.legend.title = title;
  if (panels[0].length === 3) {
    const [xaxis, yaxis, zaxis] = panels[0].map((axis) =>
      buildAxis({ ...axis, label: getShortLabel(axis) }),
    );
    const camera = { eye: { x: 1.4, y: 1.4, z: 0.8 }, center: { x: 0, y: 0, z: -0.25 } };
    layout.margin = { l: 0, r: 20, t: 30, b: 0 };
    return { ...layout, scene: { xaxis, yaxis, zaxis, annotations, camera, aspectmode: "data" } };
  }
  const domains = panels.length > 1 ? [[0, 0.455], [0.545, 1]] : [[0, 1]];
  for (const [index, [x, y]] of panels.entries()) {
    const { xaxis, yaxis } = getAxisReferences(index, "axis");
    const suffix = xaxis.slice(1);
    layout[`xaxis${suffix}`] = { ...buildAxis(x), domain: domains[index], anchor: yaxis };
    layout[`yaxis${suffix}`] = { ...buildAxis(y), anchor: xaxis, scaleanchor: xaxis };
  }
  return { ...layout, annotations };
}

async function drawPlot() {
  plot.ariaBusy = "true";
  const panels = getPanels();
  const size = Number(getElement("size").value) / (panels[0].length === 3 ? 2 : 1);
  const allSeries = buildSeries(size);
  const overlays = panels.map((panel, index) => buildOverlays(panel, index, size));
  const points = panels.flatMap((panel, panelIndex) =>
    allSeries.map(({ name, rows, marker, rank }, index) => ({
      ...buildTrace(rows, panel, panelIndex),
      marker: { ...marker },
      name: escapeLabel(name ?? ""),
      showlegend: name !== undefined && panelIndex === 0,
      legendgroup: String(index),
      legendrank: 1 + (rank ?? 0),
    })),
  );
  const traces = [...points, ...overlays.flatMap((overlay) => overlay.traces)];
  const layout = buildLayout(panels, overlays.flatMap((overlay) => overlay.annotations));
  await Plotly.react(plot, traces, layout, {
    responsive: true,
    displaylogo: false,
    showSendToCloud: false,
    modeBarButtonsToRemove: ["select2d", "lasso2d"],
    toImageButtonOptions: { format: "svg", filename: "ordination" },
  });
  plot.ariaBusy = "false";
}

// Fills a table with an object's ID, its first metadata columns and its displayed coordinates.
function describeObject(table, row, maxColumns = Infinity) {
  const columns = new Set([getColorColumn(), ...data.columns].filter(Boolean));
  const entries = [
    ...[...columns].slice(0, maxColumns).map((c) => [c.name, c.levels[c.codes[row]]]),
    ...[...new Set(getPanels().flat())]
      .filter((axis) => axis !== emptyAxis)
      .map((axis) => [axis.label.split(" (")[0], axis.values[row].toPrecision(4)]),
  ];
  table.replaceChildren();
  table.createCaption().textContent = data.ids[row] + (row < data.referenceCount ? "" : " (new)");
  for (const cells of entries) {
    const tableRow = table.insertRow();
    for (const cell of cells) tableRow.insertCell().textContent = cell;
  }
  table.hidden = false;
}

const getEventRow = ({ points: [point] }) => point.data.meta.rows[point.pointNumber];

function moveTooltip({ clientX, clientY }) {
  const { style } = getElement("tooltip");
  const [isRight, isLow] = [clientX > innerWidth / 2, clientY > innerHeight / 2];
  style.left = `${clientX + (isRight ? -14 : 14)}px`;
  style.top = `${clientY + (isLow ? -14 : 14)}px`;
  style.translate = `${isRight ? -100 : 0}% ${isLow ? -100 : 0}%`;
}

// An exact ID selects that object alone; other text selects the IDs that contain it.
function searchIds() {
  const text = getElement("search").value.trim();
  const [query, exactRows] = [normalizeText(text), allRows.filter((row) => data.ids[row] === text)];
  const partialRows = text ? allRows.filter((row) => searchKeys[row].includes(query)) : [];
  const rows = exactRows.length ? exactRows : partialRows;
  matches = rows.slice(0, MAX_MATCHES);
  const count = `${rows.length.toLocaleString("en")} match${rows.length === 1 ? "" : "es"}`;
  const limit = rows.length > MAX_MATCHES ? `; the first ${MAX_MATCHES} are circled` : "";
  getElement("matches").textContent = text ? count + limit : "";
  getElement("details").hidden = true;
  if (rows.length === 1) describeObject(getElement("details"), rows[0]);
  return drawPlot();
}

function fillSelect(id, labels, selectedIndex) {
  const select = getElement(id);
  select.append(...labels.map((label, index) => new Option(label, index)));
  if (selectedIndex in labels) select.value = selectedIndex;
  select.parentElement.hidden = selectedIndex >= labels.length || !labels.length;
}

async function initializePage() {
  for (const [index, id] of ["x", "y", "z"].entries()) {
    fillSelect(id, index < axes.length ? axes.map(getShortLabel) : [], index);
  }
  const names = data.columns.map((column) => column.name);
  fillSelect("color", names, names.indexOf(data.colorName));
  getElement("view").parentElement.hidden = axes.length < 3;
  getElement("size").value = Math.min(10, 30 / allRows.length ** 0.22);
  for (const id of ["x", "y", "z", "view", "color", "size"]) {
    getElement(id).addEventListener("change", drawPlot);
  }
  let searchTimer;
  getElement("search").addEventListener("input", () => {
    plot.ariaBusy = "true";
    clearTimeout(searchTimer);
    searchTimer = setTimeout(searchIds, 250);
  });
  await drawPlot();
  const tooltip = getElement("tooltip");
  plot.addEventListener("pointermove", moveTooltip);
  plot.addEventListener("pointerleave", () => (tooltip.hidden = true));
  plot.on("plotly_hover", (event) => describeObject(tooltip, getEventRow(event), MAX_TOOLTIP_COLUMNS));
  plot.on("plotly_unhover", () => (tooltip.hidden = true));
  plot.on("plotly_click", (event) => describeObject(getElement("details"), getEventRow(event)));
}

initializePage();
