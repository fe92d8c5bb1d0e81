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

slider?.addEventListener("input", () => {
  for (const [name, frames] of charts.filter(([, frames]) => "name" in frames[0])) {
    const frame = frames[slider.value];
    document.getElementById("round").value = frame.name;
    slider.setAttribute("aria-valuetext", `round ${frame.name}`);
    draw(name, frame);
  }
});

Promise.all(charts.map(([name, frames]) => draw(name, frames[0]))).then(() => {
  document.body.classList.add("drawn");
});
