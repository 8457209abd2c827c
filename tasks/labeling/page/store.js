// The server's state as this tab knows it. A decision counts only once the server has stored it.
export const state = {
  classes: [],
  items: {queue: [], check: [], discarded: []},
  decisions: {},  // by image id, oldest first
  notes: {},
  is_analyzing: false,
};
const OFFLINE_MESSAGE = "The server does not answer. Your earlier decisions are stored: " +
  "run plantlab review again, and open the address that it prints.";
let writeCount = 0;

async function sendRequest(path, options) {
  const response = await fetch(path, options).catch(() => { throw new Error(OFFLINE_MESSAGE); });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

export async function postJson(path, body) {
  writeCount += 1;
  try {
    const headers = {"Content-Type": "application/json"};
    return await sendRequest(path, {method: "POST", headers, body: JSON.stringify(body)});
  } finally {
    writeCount += 1;
  }
}

// A response that overlaps a write may predate it, and is requested again.
export async function loadState() {
  const initialWriteCount = writeCount;
  const values = await sendRequest("state");
  if (writeCount === initialWriteCount) Object.assign(state, values);
  else await loadState();
}

// `decisions` has a decision, or null for none, by image id.
export async function storeDecisions(decisions) {
  const entries = Object.entries(decisions);
  const changes = entries.map(([id, decision]) => [id, {expected: state.decisions[id] ?? null, decision}]);
  await postJson("decisions", Object.fromEntries(changes));
  for (const [id, decision] of entries) {
    if (decision) state.decisions[id] = decision;
    else delete state.decisions[id];
  }
}

// Returns the decided items in the order of their decisions, and then the others by priority.
export function getSequence(listName) {
  const items = state.items[listName];
  const itemsById = new Map(items.map(item => [item.id, item]));
  const decidedItems = Object.keys(state.decisions).flatMap(id => itemsById.get(id) ?? []);
  return [...decidedItems, ...items.filter(item => !state.decisions[item.id])];
}

export const countUnsaved = () => Object.values(state.decisions).filter(({action}) => action !== "skip").length;
export const getClassName = label => state.classes.find(entry => entry.label === label)?.name ?? label;
