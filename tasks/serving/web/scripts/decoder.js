// Decodes a file to upright sRGB pixels on white, as plantmodels/data/decoding/decoder.py does.
// The browser applies the EXIF orientation and the color profile.
import {readJpegOrientation} from "./exif.js";

const JPEG_SCALES = [8, 4, 2]; // those of libjpeg's DCT scaling, which averages blocks of pixels
// The EXIF orientations that move the stored image's last column or row to the left, or to the top
const LEFT_REVERSING_ORIENTATIONS = [2, 3, 6, 7];
const TOP_REVERSING_ORIENTATIONS = [3, 4, 7, 8];

export class UnreadableImageError extends Error {}

// Returns `image`, an ImageData that may be reduced, with the file's own `width` and `height`.
export async function decodeImage(file, settings) {
  if (!file.size) throw new UnreadableImageError("empty file");
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new UnreadableImageError("it is damaged, or not an image that this browser opens; use a JPEG or PNG photo");
  });
  try {
    const {width, height} = bitmap;
    if (width * height > settings.max_pixels) throw new UnreadableImageError(`more than ${settings.max_pixels / 1e6} megapixels`);
    const orientation = await readJpegOrientation(file);
    const factor = selectReductionFactor(width, height, orientation !== null, settings);
    return {image: reduceBitmap(bitmap, factor, orientation, settings.strip_pixels), width, height};
  } finally {
    bitmap.close();
  }
}

// Returns the factor of Pillow's `draft` for a JPEG file, and of `normalize_pixels` for any other.
function selectReductionFactor(width, height, isJpeg, settings) {
  const maxFactor = Math.max(1, Math.floor(Math.min(width, height) / settings.min_side));
  if (isJpeg) return JPEG_SCALES.find(scale => scale <= maxFactor) ?? 1;
  return width * height > settings.strip_pixels ? maxFactor : 1;
}

// Averages each block of `factor` x `factor` pixels. The bitmap is read in strips of at most
// `stripPixels`, since a phone limits the area of a canvas.
function reduceBitmap(bitmap, factor, orientation, stripPixels) {
  const {width, height} = bitmap;
  const columnEdges = listBlockEdges(width, factor, LEFT_REVERSING_ORIENTATIONS.includes(orientation));
  const rowEdges = listBlockEdges(height, factor, TOP_REVERSING_ORIENTATIONS.includes(orientation));
  const image = new ImageData(columnEdges.length - 1, rowEdges.length - 1);
  const rowsPerStrip = Math.max(1, Math.floor(stripPixels / (width * factor)));
  const canvas = new OffscreenCanvas(width, Math.min(height, rowsPerStrip * factor));
  const context = canvas.getContext("2d", {willReadFrequently: true});
  context.fillStyle = "white";
  for (let firstRow = 0; firstRow < image.height; firstRow += rowsPerStrip) {
    const top = rowEdges[firstRow];
    context.fillRect(0, 0, canvas.width, canvas.height);
    context.drawImage(bitmap, 0, -top);
    const strip = context.getImageData(0, 0, canvas.width, canvas.height);
    const stripRowEdges = rowEdges.slice(firstRow, firstRow + rowsPerStrip + 1).map(edge => edge - top);
    averageBlocks(strip, columnEdges, stripRowEdges, image.data.subarray(4 * image.width * firstRow));
  }
  return image;
}

// Python reduces before it transposes, so the partial block comes first on a reversed axis.
function listBlockEdges(length, factor, isReversed) {
  const edges = Array.from({length: Math.ceil(length / factor) + 1}, (_, index) => Math.min(index * factor, length));
  return isReversed ? edges.map(edge => length - edge).reverse() : edges;
}

function averageBlocks({data, width}, columnEdges, rowEdges, output) {
  let outputIndex = 0;
  for (let row = 1; row < rowEdges.length; row++) {
    for (let column = 1; column < columnEdges.length; column++) {
      let red = 0;
      let green = 0;
      let blue = 0;
      for (let y = rowEdges[row - 1]; y < rowEdges[row]; y++) {
        const end = 4 * (y * width + columnEdges[column]);
        for (let index = 4 * (y * width + columnEdges[column - 1]); index < end; index += 4) {
          red += data[index];
          green += data[index + 1];
          blue += data[index + 2];
        }
      }
      const pixelCount = (rowEdges[row] - rowEdges[row - 1]) * (columnEdges[column] - columnEdges[column - 1]);
      output[outputIndex++] = Math.round(red / pixelCount);
      output[outputIndex++] = Math.round(green / pixelCount);
      output[outputIndex++] = Math.round(blue / pixelCount);
      output[outputIndex++] = 255;
    }
  }
}
