// Puts the page together, for the chosen trace and theme.

const {traces, notes} = JSON.parse($("data").textContent);
const timeline = new Timeline();
const addressMap = new AddressMap();
const systemDark = matchMedia("(prefers-color-scheme: dark)");
let current = 0;

function show(index) {
  const trace = traces[(current = index)];
  document.title = `${trace.name} · tallyalloc`;
  $("title").textContent = trace.name;
  $("trace").value = index;
  $("overview").hidden = $("trace").hidden = traces.length === 1;
  $("over-time").hidden = trace.events === 0;
  $("results-title").textContent = trace.ranOut ? "Allocators compared, on the requests that succeeded" : "What each allocator needs";
  $("peak-hint").hidden = trace.ranOut;
  for (const it of document.querySelectorAll(".moment")) it.textContent = trace.ranOut ? "the failed request" : "the peak";
  showMatrix(traces, index, (chosen) => {
    show(chosen);
    $("verdict").scrollIntoView({behavior: "smooth"});
  });
  showVerdict(trace);
  showResults(trace, notes);
  timeline.show(trace);
  showWaste(trace);
  addressMap.show(trace);
  showSizes(trace);
  showHolders(trace);
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  $("theme").textContent = dark ? "Light" : "Dark";
  $("theme").onclick = () => setTheme(!dark);
  show(current);
}

$("trace").append(...traces.map((trace, index) => element("option", {value: index}, trace.name)));
$("trace").onchange = () => show(Number($("trace").value));
$("size-measure").onchange = () => showSizes(traces[current]);
systemDark.onchange = () => setTheme(systemDark.matches);
setTheme(systemDark.matches);
