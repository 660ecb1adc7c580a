import { el, scaleOf } from "./dom.js";

const leastSide = 7;
const mostFrames = 16;
const leastContrast = 1 / 4;

/**
 * Says how a row of a field is drawn, or gives null if it is no image. Each frame lists where its channels start,
 * and step is the distance between pixels. A field of a group of frames has that group's stack and axis.
 */
export function layoutOf(shape, coloured, { stack = 1, axis = 0 } = {}) {
  if (shape.length === 2) return layoutOf([...shape, 1], coloured);
  if (shape.length === 4) {
    const one = shape[0] > 0 && layoutOf(shape.slice(1), coloured);
    if (!one || shape[0] * one.frames.length > mostFrames) return null;
    const size = shape[1] * shape[2] * (shape[3] ?? 1);
    const frames = Array.from({ length: shape[0] }, (_, k) => one.frames.map((starts) => starts.map((start) => start + k * size)));
    return { ...one, frames: frames.flat() };
  }
  if (shape.length !== 3) return null;
  const first = stack > 1 ? axis === 0 : shape[0] < shape[2];
  const [channels, height, width] = first ? shape : [shape[2], shape[0], shape[1]];
  const [depth, plane] = [coloured && (channels / stack) % 3 === 0 ? 3 : 1, first ? height * width : 1];
  if (channels < 1 || channels / (stack > 1 ? depth : 1) > mostFrames || Math.min(height, width) < leastSide) return null;
  const frames = Array.from({ length: channels / depth }, (_, k) => [0, 1, 2].map((c) => (k * depth + (c % depth)) * plane));
  return { height, width, step: first ? 1 : channels, frames };
}

/**
 * Gives the values that are drawn black and white. Those are 0 and 255 for bytes, and 0 and 1 for other dtypes.
 * A row that goes beyond those, or that spans too little of them to be seen, is stretched to its own range.
 */
function rangeOf(values, dtype) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    const x = Number(value);
    if (Number.isFinite(x)) [low, high] = [Math.min(low, x), Math.max(high, x)];
  }
  const white = dtype === "uint8" ? 255 : 1;
  const fits = low >= 0 && high <= white;
  if (low < high && !(fits && high - low >= leastContrast * white)) return { low, high, stretched: true };
  return { low: 0, high: white };
}

export function drawFrames(values, dtype, { height, width, step, frames }) {
  const { low, high, stretched } = rangeOf(values, dtype);
  const text = scaleOf(low, high);
  return el("div.frames", frames.map((starts) => {
    const image = new ImageData(width, height);
    for (let pixel = 0; pixel < width * height; pixel++) {
      for (let c = 0; c < 3; c++) image.data[4 * pixel + c] = (255 * (Number(values[starts[c] + pixel * step]) - low)) / (high - low);
      image.data[4 * pixel + 3] = 255;
    }
    const canvas = Object.assign(el(height > 64 ? "canvas.large" : "canvas"), { width, height });
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  }), stretched && el("small.quiet", `${text(low)} to ${text(high)}`));
}
