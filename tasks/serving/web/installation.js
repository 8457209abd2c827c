// Installs the service worker, which stores the export for offline use.
const SERVICE_WORKER_URL = "service-worker.js";

// Resolves to whether `worker` became active, as opposed to failing its installation.
function waitForActivation(worker) {
  return new Promise(resolve => {
    worker.onstatechange = () => {
      if (["activated", "redundant"].includes(worker.state)) resolve(worker.state === "activated");
    };
  });
}

// Resolves to whether every file is stored. `onProgress` takes the stored and the total bytes of
// the first installation.
async function installServiceWorker(onProgress) {
  const scope = new URL(".", location).href;
  const registration = await navigator.serviceWorker.getRegistration(scope);
  if (registration?.scope === scope && registration.active) return true;
  const channel = new BroadcastChannel(scope);
  let storedBytes = 0;
  channel.onmessage = ({data}) => {
    storedBytes = Math.max(storedBytes, data.storedBytes);
    onProgress(storedBytes, data.totalBytes);
  };
  try {
    // A browser aborts an installation after some minutes. The next one keeps the stored files.
    for (let previousBytes = -1; storedBytes > previousBytes;) {
      previousBytes = storedBytes;
      const {installing, waiting, active} = await navigator.serviceWorker.register(SERVICE_WORKER_URL);
      const worker = installing ?? waiting ?? active;
      if (worker && (worker.state === "activated" || await waitForActivation(worker))) {
        navigator.storage?.persist?.();
        return true;
      }
    }
    return false;
  } finally {
    channel.close();
  }
}

// Resolves once a later export is stored. It waits until it is activated or the page is closed.
async function waitForUpdate() {
  const registration = await navigator.serviceWorker.ready;
  registration.update().catch(() => {}); // It fails offline.
  await new Promise(resolve => {
    function checkRegistration() {
      if (registration.waiting) resolve();
      registration.installing?.addEventListener("statechange", checkRegistration);
    }
    registration.onupdatefound = checkRegistration;
    checkRegistration();
  });
}

async function activateUpdate() {
  const {waiting} = await navigator.serviceWorker.ready;
  if (waiting) { // Another tab may have activated it.
    waiting.postMessage("activate");
    await waitForActivation(waiting);
  }
  location.reload();
}
