// Starts the page of a web export: stores it for offline use, and loads the model in a worker.
const NOTICES = {
  file: "This page cannot run from a file, because browsers do not let it load the model. Put its folder on a web host with HTTPS.\n\nTo try it on this computer, run this in the folder, and open http://localhost:8000:\n\npython -m http.server -b 127.0.0.1",
  unsupported: "This browser is too old to run the model. Update it, or open the page in a current Chrome, Firefox or Safari.",
  insecure: "This page works now, but not offline: a browser saves it only from an address that begins with https://.",
  unsaved: "This page works now, but it could not be saved for offline use. Check the free storage, leave private browsing, and reload.",
  offline: "✓ Saved. It works offline.",
};

function showNotice(state, text) {
  getElement("notice").dataset.state = state;
  showText("notice", text);
  getElement("progress").hidden = true;
}

function showProgress(storedBytes, totalBytes) {
  const formatMegabytes = byteCount => (byteCount / 1e6).toFixed(1);
  showNotice("loading", `Saving the model for offline use: ${formatMegabytes(storedBytes)} of ${formatMegabytes(totalBytes)} MB`);
  Object.assign(getElement("progress"), {value: storedBytes / totalBytes, hidden: false});
}

function showPreview({preview}) {
  getElement("photo").hidden = !preview;
  if (!preview) return;
  const canvas = Object.assign(getElement("preview"), {width: preview.width, height: preview.height});
  canvas.getContext("2d").putImageData(preview, 0, 0);
}

// Returns a function that calls a handler of scripts/worker.js, which answers in request order.
function startWorker() {
  const worker = new Worker("scripts/worker.js", {type: "module"});
  const pendingCalls = [];
  worker.onmessage = ({data}) => {
    const {resolve, reject} = pendingCalls.shift();
    if ("error" in data) reject(new Error(data.error));
    else resolve(data.value);
  };
  const failure = new Promise((_, reject) => {
    worker.onerror = event => reject(new Error(event.message ?? "a script did not load"));
  });
  return (handlerName, argument) => Promise.race([failure, new Promise((resolve, reject) => {
    pendingCalls.push({resolve, reject});
    worker.postMessage({handlerName, argument});
  })]);
}

// Resolves to the function that calls the worker, once the model is loaded.
async function loadModel() {
  if (location.protocol === "file:") throw new Error(NOTICES.file);
  if (!["DecompressionStream", "OffscreenCanvas", "WebAssembly"].every(name => name in window)) throw new Error(NOTICES.unsupported);
  showNotice("loading", "Loading the model…");
  // The worker starts afterwards and reads the stored files, so that none is downloaded twice.
  const isStored = "serviceWorker" in navigator && await installServiceWorker(showProgress).catch(() => false);
  showNotice("loading", "Loading the model…");
  const callWorker = startWorker();
  showModel(await callWorker("loadModel").catch(error => {
    throw new Error(`The model could not be loaded (${error.message}). Check the connection, and reload the page.`);
  }));
  const state = isStored ? "offline" : isSecureContext ? "unsaved" : "insecure";
  showNotice(state, NOTICES[state]);
  return callWorker;
}

const modelPromise = loadModel();
modelPromise.catch(error => {
  showNotice("failed", error.message);
  getElement("inputs").hidden = true;
}).then(async () => {
  // Not earlier, since Chromium may postpone an activation during which a request is pending.
  if (location.protocol === "file:" || !navigator.serviceWorker) return;
  await waitForUpdate();
  getElement("update").hidden = false;
});

async function diagnoseFile(file) {
  try {
    const callWorker = await modelPromise;
    return await callWorker("diagnoseFile", file);
  } catch (error) {
    return {status: "error", error: error.message};
  }
}

listenForFiles(diagnoseFile, showPreview);
