// Cuts the frame and the tiles from a decoded image, as plantmodels/data/decoding/tiles.py does.
import {resizeRegion} from "./resize.js";

// Returns the RGB bytes of the whole frame or the central square of `image`.
export function resizeToSquare(image, {side, framing}) {
  const selectInterval = length => {
    const margin = framing === "whole" ? 0 : (length - Math.min(image.width, image.height)) / 2;
    return {start: margin, end: length - margin, min: 0, max: length};
  };
  return resizeRegion(image, selectInterval(image.width), selectInterval(image.height), side);
}

// Returns the grids of a file of `width` x `height` pixels, coarse to fine.
export function planGrids(width, height, metadata) {
  if (metadata.preprocessing.framing !== "whole") return [];
  const settings = metadata.web.tiles;
  const shortSide = Math.min(width, height);
  const aspectRatio = Math.max(width, height) / shortSide;
  const shortSideCounts = [];
  if (aspectRatio >= settings.min_elongated_aspect_ratio) shortSideCounts.push(1);
  if (shortSide >= settings.min_large_image_size) shortSideCounts.push(2);
  return shortSideCounts.map(shortSideCount => ({
    shortSideCount,
    longSideCount: Math.min(Math.ceil(shortSideCount * aspectRatio / settings.max_tile_stretch), settings.max_tiles_on_long_side),
  }));
}

// Returns the RGB bytes of each tile of one grid, in row-major order.
export function cutTiles(image, {shortSideCount, longSideCount}, {side}) {
  const [rowCount, columnCount] = image.width >= image.height ? [shortSideCount, longSideCount] : [longSideCount, shortSideCount];
  const minLength = Math.ceil(Math.min(image.width, image.height) / shortSideCount);
  return listIntervals(image.height, rowCount, minLength).flatMap(
    rows => listIntervals(image.width, columnCount, minLength).map(columns => resizeRegion(image, columns, rows, side)),
  );
}

// Returns `count` evenly spaced intervals that cover `totalLength`, and may overlap.
function listIntervals(totalLength, count, minLength) {
  const length = Math.max(minLength, Math.ceil(totalLength / count));
  const step = (totalLength - length) / Math.max(1, count - 1);
  return Array.from({length: count}, (_, index) => {
    const start = roundHalfToEven(index * step);
    return {start, end: start + length, min: start, max: start + length};
  });
}

function roundHalfToEven(value) {
  return value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);
}
