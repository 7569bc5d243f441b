// The verdict, the tables of figures, and the waste.

// Cells for `values`, of which the least are the best. A missing one competes for nothing.
function ranked(values, format, missing) {
  const least = Math.min(...values.filter((it) => it !== undefined));
  return values.map((it, i) => it === undefined
    ? missing(i)
    : element("td", {className: it === least && values.length > 1 ? "best" : ""}, format(it, i)));
}

const failedCell = () => element("td", {className: "failed"}, "out of memory");
const replayed = (trace) => trace.allocators.filter((it) => it.name !== "recorded");

function showVerdict(trace) {
  const [verdict, ...rest] = [...trace.findings, ...trace.advice, ...trace.details];
  const colon = verdict.indexOf(":") + 1;
  $("verdict").replaceChildren(
    element("p", {}, element("b", {}, verdict.slice(0, colon)), verdict.slice(colon)),
    ...rest.map((line) => element("p", {}, line)));
  for (const [id, box, rows] of [["ranks", "job", trace.ranks], ["needs", "needs", trace.needs]]) {
    $(box).hidden = rows.length === 0;
    fillTable($(id), rows[0] ?? [], rows.slice(1));
  }
}

function showResults(trace, generalNotes) {
  const compared = replayed(trace);
  const finished = (key) => compared.map((it) => (it.failed ? undefined : it[key]));
  const dash = () => "–";
  const columns = [
    ["Peak reserved", ranked(finished("peak"), (it) => formatBytes(it), failedCell)],
    ["Efficiency", ranked(finished("peak"), (_, i) => percent(compared[i].efficiency), dash)],
    ...(compared.some((it) => it.cap) ? [
      ["Minimum limit", ranked(compared.map((it) => it.capBytes), (it, i) => `${formatBytes(it)} (${compared[i].cap.toFixed(3)})`, dash)],
      ["Flushes at that limit", compared.map((it) => (it.cap ? count(it.flushes) : dash()))],
    ] : []),
    ["Driver calls", ranked(finished("calls"), count, dash)],
    ["Driver time", ranked(finished("driverMs"), (it) => `${it.toFixed(1)} ms`, dash)],
  ];
  const rows = trace.allocators.map((it, i) => [
    element("span", {}, swatch(lineKey(it, i)), allocatorName(it)),
    ...columns.map(([, cells], column) => cells[i] ?? [formatBytes(it.peak), percent(it.efficiency)][column] ?? dash()),
  ]);
  fillTable($("results"), ["Allocator", ...columns.map(([title]) => title)], rows);
  const summary = `${formatBytes(trace.peakLive)} is live at the peak of ${plural(trace.events, "event")}. ` +
                  "The best of a column is in bold.";
  $("notes").replaceChildren(element("p", {}, [summary, ...trace.notes, ...generalNotes].join(" ")));
}

function showMatrix(traces, current, choose) {
  const names = replayed(traces.at(-1)).map(allocatorName);  // those that ran on all
  const rows = traces.map((trace, index) => {
    const compared = replayed(trace).slice(0, names.length);
    return [
      element("button", {type: "button", ariaCurrent: String(index === current), onclick: () => choose(index)}, trace.name),
      ...ranked(compared.map((it) => (it.failed ? undefined : it.peak)), (_, i) => percent(compared[i].efficiency), failedCell),
    ];
  });
  fillTable($("matrix"), ["Trace", ...names], rows);
}

function showWaste(trace) {
  const kinds = USES.slice(1);
  const {allocators} = trace;
  const names = allocators.map(allocatorName);
  // Names go above the bars, where a narrow screen has room for them.
  const labels = {
    id: "labels",
    afterDatasetsDraw(chart) {
      const {ctx, chartArea, scales} = chart;
      Object.assign(ctx, {font: `13px ${Chart.defaults.font.family}`, fillStyle: colour("text"), textAlign: "left", textBaseline: "bottom"});
      names.forEach((name, i) => {
        const text = `${name}: ${formatBytes(sum(allocators[i].uses.slice(1)))}`;
        ctx.fillText(text, chartArea.left + 4, scales.y.getPixelForValue(i) - 9, chartArea.width - 4);
      });
    },
  };
  $("waste").parentNode.style.height = `${50 + 44 * names.length}px`;
  drawChart("waste", {
    type: "bar",
    data: {
      labels: names,
      datasets: kinds.map((use, i) => (
        {label: use.name, data: allocators.map((it) => it.uses[i + 1]), backgroundColor: colour(use.key), barThickness: 14})),
    },
    options: {
      indexAxis: "y",
      layout: {padding: {top: 6}},
      interaction: {mode: "index", axis: "y", intersect: false},
      scales: {x: byteAxis({stacked: true, bounds: "data"}), y: {stacked: true, display: false}},
      plugins: {tooltip: {callbacks: {label: (item) => ` ${formatBytes(item.raw)}  ${item.dataset.label}`}}},
    },
    plugins: [labels],
  });
  $("waste-legend").replaceChildren(...useLegend(kinds));
  fillTable($("waste-table"), ["Allocator", ...USES.map((use) => use.name)],
            allocators.map((it, i) => [names[i], ...it.uses.map((bytes) => formatBytes(bytes))]));
  $("meanings").replaceChildren(...kinds.flatMap((use) => [element("dt", {}, use.name), element("dd", {}, use.meaning)]));
}
