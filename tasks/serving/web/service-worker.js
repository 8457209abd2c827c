// Serves every file of the export from the device. FILES changes with any file, and the browser
// then installs this script again. Cache keys hold the hash, so unchanged files are kept.
const FILES = {{ files | tojson }};
const PAGE_PATH = "index.html";
const SCOPE = registration.scope;
const CACHE_NAME = `plantlab ${SCOPE}`;

const getCacheKey = file => `${SCOPE}${file.path}?${encodeURIComponent(file.integrity)}`;

// Returns the response for `file` from the cache, after downloading it if necessary.
async function loadFile(file) {
  const cache = await caches.open(CACHE_NAME);
  const cachedResponse = await cache.match(getCacheKey(file));
  if (cachedResponse) return cachedResponse;
  // The hash rejects a partly uploaded export. The page is exempt, since some hosts rewrite HTML.
  const integrity = file.path === PAGE_PATH ? "" : file.integrity;
  const download = await fetch(file.path, {cache: "no-cache", integrity});
  if (!download.ok) throw new Error(`${file.path} has HTTP status ${download.status}`);
  // A new response, because a navigation cannot use one that followed a redirect.
  const response = new Response(await download.blob());
  await cache.put(getCacheKey(file), response.clone());
  return response;
}

async function storeFiles() {
  const channel = new BroadcastChannel(SCOPE);
  const totalBytes = FILES.reduce((sum, file) => sum + file.size, 0);
  let storedBytes = 0;
  for (const file of FILES) {
    channel.postMessage({storedBytes, totalBytes});
    await loadFile(file);
    storedBytes += file.size;
  }
}

async function deleteStaleFiles() {
  if (registration.installing) return; // A later export is adding its files to the cache.
  const cache = await caches.open(CACHE_NAME);
  const currentKeys = new Set(FILES.map(getCacheKey));
  for (const request of await cache.keys()) {
    if (!currentKeys.has(request.url)) await cache.delete(request);
  }
}

addEventListener("install", event => event.waitUntil(storeFiles()));
addEventListener("activate", event => event.waitUntil(Promise.all([clients.claim(), deleteStaleFiles()])));
// An update waits for this message, so that it deletes no file that a page is still loading.
addEventListener("message", () => skipWaiting());
addEventListener("fetch", event => {
  const [url] = event.request.url.split(/[?#]/);
  const fileUrl = url === SCOPE ? SCOPE + PAGE_PATH : url;
  const file = FILES.find(({path}) => SCOPE + path === fileUrl);
  if (file) event.respondWith(loadFile(file).catch(() => fetch(event.request)));
});
