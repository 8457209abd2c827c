// The page's commands, and the keys and buttons that run them.
import {isDialogOpen, openClassDialog} from "./class-dialog.js";
import {getElement, showMessage} from "./dom.js";
import {clearQuery, getQuery, initializePicker, moveHighlight, submitQuery} from "./picker.js";
import {getClassName, getSequence, loadState, postJson, state, storeDecisions} from "./store.js";
import {describeDecision, renderPage} from "./view.js";
import {isImageVisible, toggleZoom} from "./viewer.js";

const REFRESH_INTERVALS_MS = {analyzing: 2000, idle: 15000};
const position = {
  listName: Object.hasOwn(state.items, location.hash.slice(1)) ? location.hash.slice(1) : "queue",
  itemId: undefined,  // undefined after the list's last item
  stagedLabels: undefined,  // the classes chosen so far, while a photo is given two
  isSaving: false,
  canUndo: false,
};
let undoSteps = [];  // each has a `listName`, an `id`, and the `decision` that it replaced
let isBusy = false;

const getItem = () => state.items[position.listName].find(({id}) => id === position.itemId);
const findUndecidedId = () => state.items[position.listName].find(({id}) => !state.decisions[id])?.id;
const findLastDecidedId = () => getSequence(position.listName).findLast(({id}) => state.decisions[id])?.id;

function render() {
  if (!getItem()) moveTo(findUndecidedId());
  position.canUndo = undoSteps.length > 0 || Boolean(findLastDecidedId());
  renderPage(position, proposeClass);
}

function moveTo(itemId) {
  Object.assign(position, {itemId, stagedLabels: undefined});
}

function moveBy(step) {
  const sequence = getSequence(position.listName);
  const index = sequence.findIndex(({id}) => id === position.itemId);
  moveTo(sequence[Math.max(0, (index < 0 ? sequence.length : index) + step)]?.id);
}

// One command runs at a time. A key that arrives meanwhile was meant for a photo not yet shown.
async function runCommand(command) {
  if (isBusy) return;
  isBusy = true;
  try {
    await command();
  } catch (error) {
    showMessage(error.message, true);
    await loadState().catch(() => {});
  } finally {
    isBusy = false;
    render();
  }
}

async function recordDecision(action, labels = []) {
  const item = getItem();
  if (!item) return;
  const step = {listName: position.listName, id: item.id, decision: state.decisions[item.id] ?? null};
  const decision = {action, labels, base_label: item.label};
  await storeDecisions({[item.id]: decision});
  undoSteps.push(step);
  showMessage(`Last: ${describeDecision(decision)}`);
  moveBy(1);
}

async function chooseClass(label) {
  if (!isImageVisible()) return showMessage("The photo is not shown yet, so it was not labelled.", true);
  const labels = [...new Set([...position.stagedLabels ?? [], label])];
  if (position.stagedLabels?.length === 0) position.stagedLabels = labels;
  else await recordDecision("label", labels);
}

function proposeClass(name) {
  clearQuery();
  openClassDialog(name, ({label, is_new}) => {
    const key = state.classes.find(entry => entry.label === label).key;
    showMessage(`${getClassName(label)} is ${is_new ? "now" : "already"} a class, with the number ${key}.`);
    render();
  });
}

async function removeClass(label) {
  await postJson("classes/remove", label);
  await loadState();
}

async function undoDecision() {
  // After a reload, the steps are the stored decisions, newest first.
  const step = undoSteps.pop() ?? {listName: position.listName, id: findLastDecidedId(), decision: null};
  if (!step.id) return;
  await storeDecisions({[step.id]: step.decision});
  position.listName = step.listName;
  moveTo(step.id);
  showMessage("Undone.");
}

async function saveDraft() {
  if (getElement("save").disabled) return;
  position.isSaving = true;
  showMessage("Saving. This waits for any other command that is changing the dataset.");
  render();
  try {
    const {summary, problems} = await postJson("save", {});
    undoSteps = [];
    await loadState();
    showMessage([summary, ...problems.map(problem => `Not saved: ${problem}`)].join("\n"), problems.length > 0);
  } finally {
    position.isSaving = false;
  }
}

async function revisitSkipped() {
  const skippedItems = state.items[position.listName].filter(({id}) => state.decisions[id]?.action === "skip");
  await storeDecisions(Object.fromEntries(skippedItems.map(({id}) => [id, null])));
}

// Keyed by the id of each command's button.
const commands = {
  back: () => moveBy(-1),
  "end-back": () => moveBy(-1),
  undo: undoDecision,
  skip: () => state.decisions[position.itemId] ? moveBy(1) : recordDecision("skip"),
  discard: () => position.listName !== "discarded" && recordDecision("discard"),
  keep: () => position.listName === "discarded" ? recordDecision("restore") : getItem()?.label && chooseClass(getItem().label),
  second: () => { position.stagedLabels = position.stagedLabels || position.listName !== "queue" ? undefined : []; },
  "new-class": () => proposeClass(getQuery()),
  revisit: revisitSkipped,
  save: saveDraft,
};
const COMMANDS_BY_KEY = {ArrowLeft: "back", ArrowRight: "skip", Delete: "discard", "-": "discard", "=": "keep", "+": "second"};
const COMMANDS_BY_CONTROL_KEY = {z: "undo", s: "save"};

function findKeyHandler({key, ctrlKey, metaKey, altKey, target}) {
  const bindCommand = name => name && (() => runCommand(commands[name]));
  if (ctrlKey || metaKey) return bindCommand(COMMANDS_BY_CONTROL_KEY[key.toLowerCase()]);
  const isOnControl = target.matches("button, [type=checkbox]");
  if (altKey || (isOnControl && ["Enter", " "].includes(key))) return undefined;
  if (getQuery()) return {Enter: submitQuery, Escape: clearQuery, ArrowDown: () => moveHighlight(1), ArrowUp: () => moveHighlight(-1)}[key];
  return key === " " ? () => toggleZoom() : bindCommand(COMMANDS_BY_KEY[key]);
}

document.onkeydown = event => {
  if (isDialogOpen() || event.isComposing) return;
  const handler = findKeyHandler(event);
  const isText = event.key.length === 1 && event.key !== " " && !event.ctrlKey && !event.metaKey;
  // A key that is held down must not decide one photo after another.
  if (handler || (isText && event.repeat)) event.preventDefault();
  if (handler && !event.repeat) handler();
  else if (isText && !handler) getElement("search").focus();
};
// A clicked button keeps no focus, or Enter and Space would repeat it on the next photo.
document.onclick = ({target, detail}) => {
  if (detail && !isDialogOpen()) target.closest("button, [type=checkbox]")?.blur();
};
getElement("class-dialog").onclose = () => document.activeElement.blur();
for (const [id, command] of Object.entries(commands)) getElement(id).onclick = () => runCommand(command);
for (const button of document.querySelectorAll("nav button")) {
  button.onclick = () => runCommand(() => {
    position.listName = button.dataset.list;
    history.replaceState(null, "", `#${position.listName}`);
    moveTo(undefined);
    showMessage("");
  });
}
getElement("show-suggestions").onchange = render;
initializePicker({
  chooseClass: label => runCommand(() => chooseClass(label)),
  removeClass: label => runCommand(() => removeClass(label)),
  proposeClass,
});

async function refreshPage() {
  if (isBusy || document.hidden) return;
  try {
    await loadState();
    if (!isBusy) render();
  } catch (error) {
    showMessage(error.message, true);
  }
}

async function refreshPeriodically() {
  await refreshPage();
  setTimeout(refreshPeriodically, REFRESH_INTERVALS_MS[state.is_analyzing ? "analyzing" : "idle"]);
}

document.onvisibilitychange = window.onfocus = refreshPage;
refreshPeriodically();
