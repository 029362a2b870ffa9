const [pad, list, button, answer] = document.querySelectorAll("canvas, ol, button, output");
const net = await import("./build/digits.mjs")
  .then(({ load }) => load())
  .catch((error) => {
    answer.textContent = "The model did not load. Start this page with run.sh.";
    throw error;
  });

// The model was trained on centred digits of about this size, in a picture of side by side.
const [, side] = net.inputs[0].dims;
const [DIGIT_WIDTH, DIGIT_HEIGHT, PEN] = [8, 11.6, 1.6];
const small = new OffscreenCanvas(side, side).getContext("2d", { willReadFrequently: true });
const meters = Array.from({ length: 10 }, () =>
  list.appendChild(document.createElement("li")).appendChild(document.createElement("meter")),
);
let strokes = [];

function draw(context, lineWidth, place = (point) => point) {
  context.reset();
  Object.assign(context, { lineWidth, lineCap: "round", lineJoin: "round" });
  for (const stroke of strokes) {
    context.moveTo(...place(stroke[0]));
    for (const point of stroke) context.lineTo(...place(point));
  }
  context.stroke();
}

function picture() {
  const [[x, width], [y, height]] = [0, 1].map((axis) => {
    const places = strokes.flat().map((point) => point[axis]);
    const [low, high] = [Math.min(...places), Math.max(...places)];
    return [(low + high) / 2, high - low + 1];
  });
  const scale = Math.min(DIGIT_WIDTH / width, DIGIT_HEIGHT / height);
  draw(small, PEN, ([across, down]) => [across - x, down - y].map((n) => n * scale + side / 2));
  const { data } = small.getImageData(0, 0, side, side);
  return Float32Array.from({ length: side * side }, (_, pixel) => data[4 * pixel + 3] / 255);
}

function show() {
  draw(pad.getContext("2d"), 16);
  for (const meter of meters) meter.value = 0;
  answer.textContent = "";
  if (!strokes.length) return;
  const { digits, log_probabilities: scores } = net.run({ pictures: picture() }); // likeliest first
  digits.data.forEach((digit, rank) => (meters[digit].value = Math.exp(scores.data[rank])));
  answer.textContent = `I read a ${digits.data[0]}.`;
}

function extend(event) {
  if (!pad.hasPointerCapture(event.pointerId)) return;
  strokes.at(-1)?.push([event.offsetX, event.offsetY]);
  show();
}

pad.addEventListener("pointermove", extend);
pad.addEventListener("pointerdown", (event) => {
  pad.setPointerCapture(event.pointerId);
  strokes.push([]);
  extend(event);
});
button.addEventListener("click", () => {
  strokes = [];
  show();
});
show();
