// Live memory, and each allocator's reserved memory, over time.

class Timeline {
  constructor() {
    const extent = () => [this.chart.chartArea.left, this.chart.chartArea.right];
    this.zoom = new Zoom($("timeline").parentNode, $("timeline-zoom"), extent, () => {
      Object.assign(this.chart.options.scales.x, {min: this.zoom.from, max: this.zoom.to});
      this.chart.update();
    });
  }

  // A moment's reserved bytes are given only where they differ from the last one's.
  static reserved(trace, allocator) {
    const changes = new Map(allocator.reserved);
    let y = 0;
    return trace.x.slice(0, allocator.moments).map((x, i) => ({x, y: (y = changes.get(i) ?? y)}));
  }

  show(trace) {
    const last = trace.x.at(-1) ?? 0;
    const [unit, scale] = last >= 2e6 ? ["s", 1e6] : last >= 2e3 ? ["ms", 1e3] : ["µs", 1];
    const moment = (x) => (trace.timed ? `${+(x / scale).toPrecision(9)} ${unit}` : count(x));
    const line = (label, key, data, more) => ({
      label, key, data, borderColor: colour(key), backgroundColor: colour(key), borderWidth: 2, stepped: "before", ...more,
    });
    const datasets = [
      line("Live", "live", trace.x.map((x, i) => ({x, y: trace.live[i]})),
           {backgroundColor: colour("live-area"), borderWidth: 1, fill: true, order: 99}),
      ...trace.allocators.map((it, i) =>
        line(allocatorName(it), lineKey(it, i), Timeline.reserved(trace, it),
             {order: i, borderDash: it.name === "recorded" || i >= 8 ? [6, 4] : []})),
    ];
    this.chart = drawChart("timeline", {
      type: "line",
      data: {datasets},
      options: {
        parsing: false,
        elements: {point: {radius: 0}},
        interaction: {mode: "index", axis: "x", intersect: false},
        scales: {
          x: {
            type: "linear",
            title: {display: !trace.timed, text: "event"},
            ticks: {callback: moment, maxRotation: 0, includeBounds: false, precision: 0, autoSkipPadding: 24},
          },
          y: byteAxis({grace: "3%"}),
        },
        plugins: {
          tooltip: {
            position: "nearest",
            itemSort: (a, b) => b.parsed.y - a.parsed.y,
            callbacks: {
              title: ([item]) => (trace.timed ? "" : "event ") + moment(item.parsed.x),
              label: (item) => ` ${formatBytes(item.parsed.y)}  ${item.dataset.label}`,
            },
          },
        },
      },
    });
    this.zoom.reset(trace.x[0] ?? 0, last, 4);
    $("timeline-legend").replaceChildren(...datasets.map((it, i) => this.toggle(it, i)));
  }

  toggle(dataset, index) {
    const button = element("button", {type: "button", ariaPressed: "true"}, swatch(dataset.key), dataset.label);
    button.onclick = () => {
      const visible = !this.chart.isDatasetVisible(index);
      this.chart.setDatasetVisibility(index, visible);
      button.ariaPressed = String(visible);
      this.chart.update();
    };
    return button;
  }
}
