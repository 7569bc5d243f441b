// One strip for each allocator, of the memory that it holds laid end to end. A column of pixels is
// shared out among the uses of its bytes, so that nothing is lost where blocks are narrower than that.

const MIXED = {key: "mixed", name: "Many small blocks and gaps"};
const TICK_HEIGHT = 6;

class AddressMap {
  constructor() {
    this.strips = [];
    this.zoom = new Zoom($("maps"), $("map-zoom"), () => [0, $("maps").clientWidth], () => this.draw());
    new ResizeObserver(() => this.draw()).observe($("maps"));
    addEventListener("scroll", () => ($("tip").hidden = true));
  }

  show(trace) {
    this.trace = trace;
    this.strips = trace.allocators.map((allocator) => {
      let end = 0;
      const spans = allocator.spans.map(([use, size, requested, address, stream, device, first, stack]) => (
        {use, size, requested, address, stream, device, first, stack, start: end, end: (end += size)}));
      const strip = {allocator, spans, end, canvas: element("canvas", {role: "img", ariaLabel: "Address map"})};
      strip.canvas.onpointermove = strip.canvas.onpointerdown = (event) => this.point(strip, event);
      strip.canvas.onpointerleave = (event) => ($("tip").hidden ||= event.pointerType === "mouse");
      return strip;
    });
    $("maps").replaceChildren(...this.strips.flatMap(({allocator, end, canvas}) => [
      element("p", {}, allocatorName(allocator),
              element("span", {className: "hint"}, ` ${formatBytes(end)}${allocator.failed ? ", out of memory" : ""}`)),
      canvas,
    ]));
    const mixed = this.strips.some(({spans}) => spans.some((span) => span.use === USES.length));
    $("map-legend").replaceChildren(...useLegend(mixed ? [...USES, MIXED] : USES));
    this.zoom.reset(0, Math.max(...this.strips.map((it) => it.end)), 4096);
  }

  draw() {
    if (!this.trace) return;
    for (const strip of this.strips) this.drawStrip(strip);
    const {from, to, width} = this.zoom;
    const decimals = Math.min(7, Math.max(1, Math.ceil(Math.log10(to / width)) + 1));
    $("map-axis").replaceChildren(
      ...[from, (from + to) / 2, to].map((offset) => element("span", {}, formatBytes(offset, decimals))));
  }

  drawStrip({canvas, spans}) {
    const ratio = devicePixelRatio;
    const width = (canvas.width = Math.max(1, Math.round(canvas.clientWidth * ratio)));
    const height = (canvas.height = Math.round(canvas.clientHeight * ratio)) - TICK_HEIGHT * ratio;
    const x = (offset) => ((offset - this.zoom.from) / this.zoom.width) * width;
    const visible = spans.filter((span) => span.end > this.zoom.from && span.start < this.zoom.to);

    const shares = [...USES, MIXED].map(() => new Float32Array(width));
    const cover = (use, from, to) => {
      for (let column = Math.max(0, Math.floor(from)); column < Math.min(width, to); ++column) {
        shares[use][column] += Math.min(to, column + 1) - Math.max(from, column);
      }
    };
    for (const span of visible) {
      const asked = span.use === 0 ? span.start + span.requested : span.end;
      cover(span.use, x(span.start), x(asked));
      cover(1, x(asked), x(span.end));
    }
    const context = canvas.getContext("2d");
    const filled = new Float32Array(width);
    [...USES, MIXED].forEach((use, index) => {
      context.fillStyle = colour(use.key);
      shares[index].forEach((share, column) => {
        if (share > 0) context.fillRect(column, height * (1 - (filled[column] += share)), 1, height * share);
      });
    });

    const [edge, tick] = [colour("card"), colour("muted")];
    const wide = (span) => span !== undefined && x(span.end) - x(span.start) > 7 * ratio;
    for (const [i, span] of visible.entries()) {
      context.fillStyle = edge;
      if (wide(span) && wide(visible[i - 1])) context.fillRect(Math.floor(x(span.start)), 0, 1, height);
      context.fillStyle = tick;
      if (span.first) context.fillRect(Math.floor(x(span.start)), height + ratio, 1, canvas.height);
    }
  }

  describe(span) {
    const {devices} = this.trace;
    const use = USES[span.use] ?? MIXED;
    const lines = [element("b", {}, swatch(use.key), `${use.name}: ${formatBytes(span.use === 0 ? span.requested : span.size)}`)];
    if (span.use === 0 && span.size > span.requested) lines.push(`and ${formatBytes(span.size - span.requested)} of rounding`);
    if (use === MIXED) lines.push(`${formatBytes(span.requested)} of it is live`);
    lines.push([
      span.address ? `at 0x${span.address.toString(16)}` : "at an address that the allocator does not tell",
      ...(span.use === 0 || use.key === "stuck" ? [`stream ${span.stream}`] : []),
      ...(devices.length > 1 ? [devices[span.device]] : []),
    ].join(", "));
    if (span.stack) lines.push(element("span", {className: "site"}, stackSite(this.trace, span.stack)));
    return lines.map((line) => element("div", {}, line));
  }

  point({canvas, spans}, event) {
    const box = canvas.getBoundingClientRect();
    const offset = this.zoom.from + ((event.clientX - box.left) / box.width) * this.zoom.width;
    const span = spans.find((it) => it.end > offset);
    const tip = $("tip");
    tip.hidden = !span;
    if (!span) return;
    tip.replaceChildren(...this.describe(span));
    tip.style.left = "0";
    const above = box.top - tip.offsetHeight - 6;
    tip.style.top = `${above > 0 ? above : box.bottom + 6}px`;
    tip.style.left = `${Math.max(8, Math.min(event.clientX - 20, document.documentElement.clientWidth - tip.offsetWidth - 8))}px`;
  }
}
