// Small charts in SVG. They are drawn at the width that they are shown at, so their text stays readable.
const SERIES = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const resizing = new ResizeObserver((entries) => entries.forEach(({ target }) => drawIfResized(target)));

/** Draw a chart now, and again whenever its box has another size. A hidden box waits until it shows. */
function keepDrawn(box, draw) {
  Object.assign(box, { draw, drawnAt: null });
  drawIfResized(box);
  resizing.observe(box);
}

function drawIfResized(box) {
  const size = String([box.clientWidth, box.clientHeight]);
  if (box.clientWidth && box.drawnAt !== size) {
    box.drawnAt = size;
    box.draw();
  }
}

/** Round numbers between two others, about as many as asked for. */
function ticks([low, high], count, least = 0) {
  const rough = Math.max(least, (high - low) / count);
  const power = 10 ** Math.floor(Math.log10(rough));
  const size = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / size);
  return Array.from({ length: Math.floor(high / size) - first + 1 }, (_, at) =>
    Number(((first + at) * size).toPrecision(6)),
  );
}

/** Put empty axes into a box. Return the chart, and the functions between values and pixels. */
function axes(box, xRange, yRange, xName) {
  const [width, height, left, bottom] = [box.clientWidth, box.clientHeight, 44, 20];
  const widened = ([low, high]) => (low < high ? [low, high] : [low - 1, high + 1]);
  const [[x0, x1], [y0, y1]] = [widened(xRange), widened(yRange)];
  const x = (value) => left + 6 + ((value - x0) / (x1 - x0)) * (width - left - 20);
  const y = (value) => height - bottom - ((Math.max(y0, value) - y0) / (y1 - y0)) * (height - bottom - 10);
  const chart = shape("svg", { width, height }, shape("text", { x: 0, y: height - 4 }, xName));
  for (const tick of ticks([y0, y1], Math.min(6, height / 20))) {
    chart.append(shape("line", { x1: left, x2: width, y1: y(tick), y2: y(tick), class: "grid" }));
    chart.append(shape("text", { x: left - 4, y: y(tick) + 4, "text-anchor": "end" }, minus(String(tick))));
  }
  for (const tick of ticks([x0, x1], width / 70, 1)) {
    chart.append(shape("text", { x: x(tick), y: height - 4, "text-anchor": "middle" }, minus(String(tick))));
  }
  box.replaceChildren(chart);
  const xAt = (event) =>
    x0 + ((event.clientX - chart.getBoundingClientRect().left - x(x0)) / (x(x1) - x(x0))) * (x1 - x0);
  return { chart, x, y, xAt, width, height };
}

const polyline = (points, stroke) => shape("polyline", { points: points.join(" "), stroke, fill: "none" });

/** Draw values by step or layer. `markTrace` then puts a cursor on one of those. */
function drawTrace(box, points, xName, onClick) {
  const known = points.filter(([, value]) => value !== null);
  keepDrawn(box, () => {
    box.moveCursor = null;
    if (!known.length) return box.replaceChildren();
    const { chart, x, y, xAt, height } = axes(
      box,
      extent(known.map(([at]) => at)),
      extent(known.map(([, value]) => value)),
      xName,
    );
    const cursor = shape("line", { y1: 0, y2: height - 20, class: "cursor", visibility: "hidden" });
    chart.append(
      polyline(
        known.map(([at, value]) => [x(at).toFixed(1), y(value).toFixed(1)]),
        SERIES[0],
      ),
      cursor,
    );
    if (known.length < 80)
      chart.append(...known.map(([at, value]) => shape("circle", { cx: x(at), cy: y(value), r: 2, fill: SERIES[0] })));
    if (onClick) chart.addEventListener("click", (event) => onClick(Math.round(xAt(event))));
    box.moveCursor = (at) =>
      Object.entries({ x1: x(at), x2: x(at), visibility: "visible" }).forEach((pair) => cursor.setAttribute(...pair));
    if ("marked" in box) box.moveCursor(box.marked);
  });
}

function markTrace(box, at) {
  box.marked = at;
  box.moveCursor?.(at);
}
