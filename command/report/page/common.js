// What all parts of the page use. Text from a trace only ever goes into text nodes and canvases.

const $ = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const sum = (values) => values.reduce((a, b) => a + b, 0);
const count = (value) => value.toLocaleString("en-US");
const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (share) => (share === null ? "–" : `${(100 * share).toFixed(1)}%`);

// In the order of Layout::Use.
const USES = [
  {key: "live", name: "Live", meaning: "Bytes that the job asked for."},
  {key: "rounding", name: "Rounding", meaning: "The ends of live blocks that were not asked for."},
  {key: "partly", name: "Partly used",
   meaning: "Free, in a page or segment that a live block keeps from being given back."},
  {key: "idle", name: "Idle", meaning: "Whole pages or segments with nothing live in them. Emptying the cache returns them."},
  {key: "stuck", name: "On other streams",
   meaning: "Free, but not usable by the latest request: another stream or a private pool owns it, or still has work on it."},
];

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function swatch(key) {
  const node = element("span", {className: "swatch"});
  node.style.background = `var(--${key})`;
  return node;
}

function useLegend(uses) {
  return uses.map((use) => element("span", {title: use.meaning}, swatch(use.key), use.name));
}

// `rows` holds text, nodes, or ready cells.
function fillTable(table, header, rows) {
  const cell = (it) => (it instanceof HTMLTableCellElement ? it : element("td", {}, it));
  table.replaceChildren(
    element("tr", {}, ...header.map((it) => element("th", {scope: "col"}, it))),
    ...rows.map((row) => element("tr", {}, ...row.map(cell))));
}

function formatBytes(size, decimals) {
  const power = Math.min(5, Math.max(0, Math.floor(Math.log2(size || 1) / 10)));
  const value = size / 1024 ** power;
  const digits = decimals === undefined ? value.toFixed(power ? 2 : 0) : +value.toFixed(decimals);
  return `${digits}\u00a0${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

function allocatorName(it) {
  if (it.name === "recorded") return `${it.recordedBy}, as recorded`;
  return it.name + (it.model ? " (model)" : "") + (it.backend === "cuda" ? " (GPU)" : "");
}

const lineKey = (it, index) => (it.name === "recorded" ? "text" : `line-${index % 8}`);
const stackSite = (trace, stack) => trace.stacks[stack][0];

// An axis of bytes whose ticks are round in binary units.
function byteAxis(extra) {
  return {
    beginAtZero: true,
    ticks: {callback: (value) => (value ? formatBytes(value, 2) : "0"), maxRotation: 0},
    afterBuildTicks(axis) {
      const most = axis.isHorizontal() ? Math.max(2, axis.chart.width / 90) : 7;
      const step = 2 ** Math.max(0, Math.ceil(Math.log2(axis.max / most)));
      axis.ticks = Array.from({length: Math.floor(axis.max / step) + 1}, (_, i) => ({value: i * step}));
    },
    ...extra,
  };
}

function drawChart(id, config) {
  Chart.getChart(id)?.destroy();
  Object.assign(Chart.defaults, {
    color: colour("muted"), borderColor: colour("rule"), animation: false, maintainAspectRatio: false, locale: "en-US",
  });
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  Chart.defaults.plugins.legend.display = false;
  return new Chart(id, config);
}

// Zooming along x, by dragging across `surface` or with the buttons put into `controls`.
class Zoom {
  // `extent` gives the left and right of the plotted area, in the surface's pixels.
  constructor(surface, controls, extent, redraw) {
    this.redraw = redraw;
    const button = (text, label, onclick) => element("button", {type: "button", title: label, ariaLabel: label, onclick}, text);
    this.buttons = {
      left: button("‹", "Move left", () => this.change(1, -0.5)),
      right: button("›", "Move right", () => this.change(1, 0.5)),
      closer: button("+", "Zoom in", () => this.change(0.4, 0)),
      farther: button("−", "Zoom out", () => this.change(2.5, 0)),
      all: button("All", "Show all", () => this.show(...this.limits)),
    };
    controls.append(...Object.values(this.buttons));
    surface.classList.add("zoomable");
    surface.ondblclick = this.buttons.all.onclick;

    const selection = element("div", {className: "selection"});
    const position = (event) => {
      const [left, right] = extent();
      return Math.min(right, Math.max(left, event.clientX - surface.getBoundingClientRect().left));
    };
    let start = null;
    const stop = () => {
      start = null;
      selection.remove();
    };
    surface.addEventListener("pointerdown", (event) => (start = event.button === 0 ? position(event) : null));
    addEventListener("pointercancel", stop);
    addEventListener("pointermove", (event) => {
      if (start === null) return;
      const now = position(event);
      Object.assign(selection.style, {left: `${Math.min(start, now)}px`, width: `${Math.abs(now - start)}px`});
      surface.append(selection);
    });
    addEventListener("pointerup", (event) => {
      if (start === null) return;
      const [left, right] = extent();
      const ends = [start, position(event)].sort((a, b) => a - b);
      stop();
      if (ends[1] - ends[0] > 6) this.show(...ends.map((x) => this.from + ((x - left) / (right - left)) * this.width));
    });
  }

  get width() {
    return this.to - this.from;
  }

  // `finest` is the least width that can be shown.
  reset(from, to, finest) {
    this.limits = [from, Math.max(to, from + finest)];
    this.finest = finest;
    this.show(...this.limits);
  }

  change(factor, shift) {
    const middle = this.from + (0.5 + shift) * this.width;
    this.show(middle - (factor * this.width) / 2, middle + (factor * this.width) / 2);
  }

  show(from, to) {
    const [least, most] = this.limits;
    const width = Math.min(most - least, Math.max(this.finest, to - from));
    this.from = Math.max(least, Math.min(from, most - width));
    this.to = this.from + width;
    const {left, right, closer, farther, all} = this.buttons;
    left.disabled = this.from <= least;
    right.disabled = this.to >= most;
    closer.disabled = width <= this.finest;
    farther.disabled = all.disabled = left.disabled && right.disabled;
    this.redraw();
  }
}
