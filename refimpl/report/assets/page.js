// Draws each chart. A chart is a list of frames: one, or one for each stop of the round slider.
const charts = Object.entries(JSON.parse(document.getElementById("charts").textContent));
const slider = document.getElementById("slider");
const touch = matchMedia("(pointer: coarse)").matches;

function draw(name, frame) {
  // plotly writes into what it is given. On a touch screen, a drag should scroll the page.
  const { data, layout } = structuredClone(frame);
  layout.dragmode = touch ? false : "zoom";
  return Plotly.react(name, data, layout, { responsive: true, displayModeBar: false });
}

// Only the browser knows how wide a name is. One that would overprint an earlier one is hidden.
function hideOverlaps(chart) {
  const shown = [];
  const points = [...chart.querySelectorAll(".textpoint text")].reverse(); // the server's first
  for (const text of [...points, ...chart.querySelectorAll(".xtick text")]) {
    const box = text.getBoundingClientRect();
    const slack = 3; // pixels: a box is larger than its letters
    const overlaps = shown.some((other) =>
      Math.min(box.right, other.right) - Math.max(box.left, other.left) > slack &&
      Math.min(box.bottom, other.bottom) - Math.max(box.top, other.top) > slack);
    text.style.visibility = overlaps ? "hidden" : "";
    if (!overlaps) shown.push(box);
  }
}

slider?.addEventListener("input", () => {
  for (const [name, frames] of charts.filter(([, frames]) => "name" in frames[0])) {
    const frame = frames[slider.value];
    document.getElementById("round").value = frame.name;
    slider.setAttribute("aria-valuetext", `round ${frame.name}`);
    draw(name, frame);
  }
});

Promise.all(charts.map(([name, frames]) => draw(name, frames[0]))).then((drawn) => {
  for (const chart of drawn) {
    hideOverlaps(chart);
    chart.on("plotly_afterplot", () => hideOverlaps(chart));
  }
  document.body.classList.add("drawn");
});
