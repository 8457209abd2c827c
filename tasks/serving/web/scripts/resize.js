// An antialiased bilinear resize with the results of Pillow's. A canvas filters differently, and
// not alike in all browsers.
import {sum} from "./arrays.js";

const FRACTION_BITS = 22; // of Pillow's fixed-point weights

// Returns the RGB bytes of the ImageData `image`, resized to `side` x `side`. Each of `columns` and
// `rows` has the interval to resize, from `start` to `end`, and the interval that the filter may
// read, from `min` to `max`.
export function resizeRegion(image, columns, rows, side) {
  const rowCount = rows.max - rows.min;
  const source = image.data.subarray(4 * image.width * rows.min);
  const transposed = resampleAndTranspose(source, 4, image.width, rowCount, createKernels(columns, side, columns.min));
  return resampleAndTranspose(transposed, 3, rowCount, side, createKernels(rows, side, 0));
}

// Returns the triangle filter of each output pixel. The pixel at `min` has the index `minIndex`.
function createKernels({start, end, min, max}, side, minIndex) {
  const scale = (end - start) / side;
  const radius = Math.max(scale, 1);
  return Array.from({length: side}, (_, outputIndex) => {
    const center = start - min + (outputIndex + 0.5) * scale;
    const first = Math.max(0, Math.trunc(center - radius + 0.5));
    const length = Math.min(max - min, Math.trunc(center + radius + 0.5)) - first;
    const weights = Array.from({length}, (_, index) => Math.max(0, 1 - Math.abs(first + index + 0.5 - center) / radius));
    const total = sum(weights);
    return {
      firstIndex: minIndex + first,
      weights: Int32Array.from(weights, weight => Math.round(weight / total * 2 ** FRACTION_BITS)),
    };
  });
}

// Filters each row of `source`, and returns RGB bytes in which that row is a column.
function resampleAndTranspose(source, channelCount, width, height, kernels) {
  const output = new Uint8Array(3 * kernels.length * height);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < kernels.length; x++) {
      const {firstIndex, weights} = kernels[x];
      for (let channel = 0; channel < 3; channel++) {
        const offset = channelCount * (y * width + firstIndex) + channel;
        let total = 1 << (FRACTION_BITS - 1);
        for (let index = 0; index < weights.length; index++) total += weights[index] * source[offset + channelCount * index];
        output[3 * (x * height + y) + channel] = Math.min(255, total >> FRACTION_BITS);
      }
    }
  }
  return output;
}
