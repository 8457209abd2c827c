// The Web Worker that loads the model and diagnoses photos, so that the page stays responsive.
import * as ort from "../runtime/onnxruntime-web.js";
import {decodeImage, UnreadableImageError} from "./decoder.js";
import {createResult} from "./results.js";
import {cutTiles, planGrids, resizeToSquare} from "./tiles.js";
import {refineWithTiles} from "./tiling.js";

let metadata;
let session;

async function fetchFile(path) {
  const response = await fetch(`../${path}`);
  if (!response.ok) throw new Error(`${path} has HTTP status ${response.status}`);
  return response;
}

// Returns the content of the gzip stream that is split into the files `paths`.
async function inflateChunks(paths) {
  const chunks = await Promise.all(paths.map(async path => (await fetchFile(path)).blob()));
  const stream = new Blob(chunks).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function loadModel() {
  metadata = await (await fetchFile("model.json")).json();
  const {runtime_chunks: runtimeChunks, model_chunks: modelChunks} = metadata.web;
  const [wasmBinary, graph] = await Promise.all([runtimeChunks, modelChunks].map(inflateChunks));
  // Threads need cross-origin isolation, whose headers a static host does not send.
  Object.assign(ort.env.wasm, {wasmBinary, numThreads: 1});
  session = await ort.InferenceSession.create(graph, {logSeverityLevel: 3});
  return metadata.web.description;
}

// Runs the graph on the RGB bytes of one square. An output that it lacks is undefined.
async function predictSquare(pixels) {
  const {side} = metadata.preprocessing;
  const outputs = await session.run({pixels: new ort.Tensor("uint8", pixels, [1, side, side, 3])});
  const readOutput = name => outputs[name] && Array.from(outputs[name].data);
  return {
    probabilities: readOutput("probabilities"),
    oodScore: readOutput("novelty")[0],
    severity: readOutput("severity"),
  };
}

async function diagnoseFile(file) {
  try {
    const {image, width, height} = await decodeImage(file, metadata.web.decoding);
    const frame = await predictSquare(resizeToSquare(image, metadata.preprocessing));
    const predictGrid = async grid => {
      const predictions = [];
      for (const tile of cutTiles(image, grid, metadata.preprocessing)) predictions.push(await predictSquare(tile));
      return predictions;
    };
    const estimate = await refineWithTiles(frame, planGrids(width, height, metadata), predictGrid, metadata);
    return {...createResult(estimate, frame.severity, metadata), preview: image};
  } catch (error) {
    if (error instanceof UnreadableImageError) return {status: "unreadable", error: error.message};
    throw error;
  }
}

// A session runs one input at a time, so requests are queued.
const handlers = {loadModel, diagnoseFile};
let queue = Promise.resolve();
onmessage = ({data: {handlerName, argument}}) => {
  queue = queue
    .then(() => handlers[handlerName](argument))
    .then(value => postMessage({value}))
    .catch(error => postMessage({error: error.message ?? String(error)}));
};
