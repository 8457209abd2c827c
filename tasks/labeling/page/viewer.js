// The photo: preloading, display and zoom.
import {createElement, getElement} from "./dom.js";

const frame = getElement("frame");
let imagesById = new Map();
let currentId;
let currentImage;

const createImage = (id, size) => createElement("img", {src: `images/${size}/${id}`, alt: "The photo to label", draggable: false});

function renderFrame() {
  const status = currentImage.complete ? "This photo cannot be shown. Skip or discard it." : "Loading…";
  frame.replaceChildren(isImageVisible() ? currentImage : createElement("p", {textContent: status}));
}

export const isImageVisible = () => Boolean(currentImage?.complete && currentImage.naturalWidth);

// Shows the image `id`, and loads those of `nearbyIds` for later.
export function showImage(id, nearbyIds) {
  imagesById = new Map([id, ...nearbyIds].map(key => [key, imagesById.get(key) ?? createImage(key, "preview")]));
  if (id === currentId) return;
  currentId = id;
  currentImage = imagesById.get(id);
  if (!currentImage.complete) currentImage.onload = currentImage.onerror = renderFrame;
  frame.classList.remove("zoomed");
  renderFrame();
}

// `x` and `y` are fractions of the frame's width and height.
function scrollFrame(x, y) {
  frame.scrollTo(x * (frame.scrollWidth - frame.clientWidth), y * (frame.scrollHeight - frame.clientHeight));
}

export function toggleZoom(x = 0.5, y = 0.5) {
  if (!isImageVisible() || !frame.classList.toggle("zoomed")) return;
  scrollFrame(x, y);
  const preview = currentImage;
  const zoomImage = createImage(currentId, "zoom");
  zoomImage.onload = () => { preview.src = zoomImage.src; preview.onload = null; };
}

function getPosition({clientX, clientY}) {
  const {left, top, width, height} = frame.getBoundingClientRect();
  return [(clientX - left) / width, (clientY - top) / height];
}

frame.onclick = event => toggleZoom(...getPosition(event));
frame.onpointermove = event => {
  if (event.pointerType !== "mouse") return;  // a finger scrolls the frame itself
  scrollFrame(...getPosition(event));
};
