// The sizes that the job asks for, and who holds its memory.

function showSizes(trace) {
  const measure = Number($("size-measure").value);
  // Everything up to the allocators' smallest block shares a bar.
  const bins = trace.sizes.map((values, power) => ({power, values})).slice(9);
  const tiny = {power: 9, values: [0, 1].map((i) => sum(trace.sizes.slice(0, 10).map((it) => it[i])))};
  bins.splice(0, 1, tiny);
  while (bins.length > 1 && bins[0].values[0] === 0) bins.shift();
  const upTo = (power) => formatBytes(2 ** power, 0);
  drawChart("sizes", {
    type: "bar",
    data: {
      labels: bins.map((bin) => upTo(bin.power)),
      datasets: [{data: bins.map((bin) => bin.values[measure]), backgroundColor: colour("live"), maxBarThickness: 60}],
    },
    options: {
      interaction: {mode: "index", intersect: false},
      scales: {
        x: {grid: {display: false}, title: {display: true, text: "request size, up to"}, ticks: {maxRotation: 0, autoSkipPadding: 12}},
        y: measure ? byteAxis() : {ticks: {precision: 0}},
      },
      plugins: {
        tooltip: {
          displayColors: false,
          callbacks: {
            title([item]) {
              const {power} = bins[item.dataIndex];
              return power === 9 ? `Up to ${upTo(power)}` : `Over ${upTo(power - 1)}, up to ${upTo(power)}`;
            },
            label(item) {
              const [requests, bytes] = bins[item.dataIndex].values;
              return [plural(requests, "request"), `${formatBytes(bytes)} live at the peak`];
            },
          },
        },
      },
    },
  });
}

function showHolders(trace) {
  const FIRST = 10;
  const stacked = trace.holders.some(([, , , stack]) => stack);
  const framed = Object.keys(trace.frames).length > 0;
  $("holders-hint").textContent =
    (trace.holders.length < trace.holderCount ? `The largest of ${plural(trace.holderCount, "group")}. ` : "") +
    (framed ? "Blocks with the same stack are one group; open it to see the stack."
     : stacked ? "Blocks with the same line and tag are one group."
             : "The trace has no stacks, so blocks are grouped by size.");
  const rows = trace.holders.map(([bytes, blocks, largest, stack, keeper]) => {
    const sizes = blocks === 1 ? "" : ` of ${blocks * largest === bytes ? "" : "up to "}${formatBytes(largest)}`;
    const share = element("div", {className: "share"});
    share.style.width = percent(bytes / (trace.holderBytes || 1));
    const head = [
      element("b", {}, formatBytes(bytes)),
      element("span", {className: "hint"}, `${percent(bytes / (trace.holderBytes || 1))} of live, in ${plural(blocks, "block")}${sizes}${keeper && `.${keeper}`}`),
    ];
    if (!stack) return element("div", {className: "holder"}, ...head, share);
    if (!framed) return element("div", {className: "holder"}, ...head, element("span", {className: "site"}, stackSite(trace, stack)), share);
    const frames = trace.stacks[stack].slice(1).map((frame) => element("li", {}, trace.frames[frame]));
    return element("details", {className: "holder"},
                   element("summary", {}, ...head, element("span", {className: "site"}, stackSite(trace, stack)), share),
                   element("ol", {}, ...frames));
  });
  const more = element("button", {type: "button", hidden: rows.length <= FIRST}, `Show ${rows.length - FIRST} more`);
  more.onclick = () => more.replaceWith(...rows.slice(FIRST));
  $("holders").replaceChildren(...rows.slice(0, FIRST), more);
}
