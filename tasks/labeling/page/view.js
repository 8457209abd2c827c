// Draws the page from the store's state and the tab's position in it.
import {createElement, getElement} from "./dom.js";
import {renderPicker} from "./picker.js";
import {countUnsaved, getClassName, getSequence, state} from "./store.js";
import {showImage} from "./viewer.js";

const PRELOAD_COUNT = 3;
const EMPTY_LISTS = {
  queue: ["No photos to label", "To queue some, run plantlab review FOLDER, or put them in the inbox and run plantlab retrain."],
  check: ["No labels to check", "No training photo's label looks wrong."],
  discarded: ["No discarded photos", "Photos that you discard are kept here once you save."],
};

const formatCount = count => count.toLocaleString("en");
const formatPercent = fraction => fraction > 0.99 ? "over 99%" : `${Math.round(100 * fraction)}%`;
const formatLabels = labels => labels.map(getClassName).join(" + ");
const setText = (id, text) => { getElement(id).textContent = text; };
const setButtonText = (id, text) => { getElement(id).firstElementChild.textContent = text; };

export function describeDecision({action, labels, base_label}) {
  if (action === "label") return (labels[0] === base_label ? "Keep " : "") + formatLabels(labels);
  return {skip: "Skip", discard: base_label ? "Remove" : "Discard", restore: "Restore"}[action];
}

function describeCurrent(item, position) {
  const decision = state.decisions[item.id];
  if (position.stagedLabels) return position.stagedLabels.length ? `${formatLabels(position.stagedLabels)} + choose the second class` : "Choose the first of two classes";
  const parts = [];
  if (item.label) parts.push(`Labelled ${formatLabels([item.label, ...item.additional_labels])}`);
  if (item.conflict && !decision) parts.push(`Set elsewhere after you chose: ${describeDecision(item.conflict)}`);
  if (decision) parts.push(`You chose: ${describeDecision(decision)}`);
  return parts.join(" · ");
}

function describeSuggestion({suggestion}) {
  if (!suggestion || !getElement("show-suggestions").checked) return "";
  if (suggestion.status === "unfamiliar") return `Unfamiliar to the model. Its guess: ${getClassName(suggestion.label)}`;
  return `Model's guess: ${getClassName(suggestion.label)}, ${formatPercent(suggestion.confidence)}`;
}

function renderHeader(position, sequence) {
  for (const button of document.querySelectorAll("nav button")) {
    const isOpen = ({id}) => (state.decisions[id]?.action ?? "skip") === "skip";
    const count = state.items[button.dataset.list].filter(isOpen).length;
    const isUnknown = button.dataset.list === "check" && state.notes.check && !count;
    button.querySelector("b").textContent = isUnknown ? (state.is_analyzing ? "…" : "?") : formatCount(count);
    button.ariaCurrent = button.dataset.list === position.listName;
  }
  const unsavedCount = countUnsaved();
  const canSave = unsavedCount > 0 || state.classes.some(entry => entry.is_new);
  const saveText = position.isSaving ? "Saving…" : `Save ${unsavedCount ? formatCount(unsavedCount) : ""}`;
  Object.assign(getElement("save"), {textContent: saveText, disabled: position.isSaving || !canSave});

  const actions = sequence.flatMap(({id}) => state.decisions[id]?.action ?? []);
  const skippedCount = actions.filter(action => action === "skip").length;
  const doneCount = actions.length - skippedCount;
  Object.assign(getElement("progress"), {max: sequence.length || 1, value: doneCount});
  getElement("progress").hidden = getElement("counts").hidden = !sequence.length;
  setText("counts", `${formatCount(doneCount)} of ${formatCount(sequence.length)} done` + (skippedCount ? `, ${formatCount(skippedCount)} skipped` : ""));
  getElement("revisit").hidden = !skippedCount;
}

function renderEnd({listName}, sequence) {
  const note = state.notes[listName];
  const saveText = countUnsaved() ? "Your decisions are stored. Save to put them in the dataset." : "Everything is saved.";
  const [title, text] = sequence.length ? ["That was the last photo", saveText] : EMPTY_LISTS[listName];
  const hasCheckNote = listName === "check" && note && !sequence.length;
  setText("end-title", hasCheckNote ? "No result yet" : title);
  setText("end-text", hasCheckNote ? note : text);
  getElement("end-back").hidden = !sequence.length;
}

function renderHeldNames(item, proposeClass) {
  const held = getElement("held");
  if (held.dataset.id === item.id) return;
  held.dataset.id = item.id;
  const buttons = item.held_names.map(name => createElement("button", {textContent: name, title: "Accept this name as a class", onclick: () => proposeClass(name)}));
  held.replaceChildren(...buttons.length ? ["Arrived as", ...buttons] : []);
}

export function renderPage(position, proposeClass) {
  const {listName} = position;
  const sequence = getSequence(listName);
  const index = sequence.findIndex(({id}) => id === position.itemId);
  renderHeader(position, sequence);
  getElement("work").hidden = index < 0;
  getElement("end").hidden = index >= 0;
  if (index < 0) return renderEnd(position, sequence);

  const item = sequence[index];
  const decision = state.decisions[item.id];
  const upcomingItems = sequence.filter(({id}, other) => other > index || !state.decisions[id]).filter(other => other !== item);
  showImage(item.id, [...upcomingItems.slice(0, PRELOAD_COUNT), ...sequence.slice(index - 1, index)].map(({id}) => id));
  const details = [item.path, ...Object.entries(item.columns).map(([name, value]) => `${name}: ${value}`)].join(" · ");
  Object.assign(getElement("details"), {textContent: details, title: details});
  setText("current", describeCurrent(item, position));
  setText("suggestion", describeSuggestion(item));
  setText("note", state.notes[listName] ?? "");
  renderHeldNames(item, proposeClass);
  setButtonText("skip", decision || listName === "discarded" ? "Next" : "Skip");
  setButtonText("discard", listName === "check" ? "Remove" : "Discard");
  setButtonText("keep", listName === "check" ? "Keep" : "Restore");
  getElement("back").disabled = index === 0;
  getElement("undo").disabled = !position.canUndo;
  getElement("second").ariaPressed = Boolean(position.stagedLabels);
  const visibility = {keep: listName !== "queue", second: listName === "queue", discard: listName !== "discarded", picker: listName !== "discarded"};
  for (const [id, isVisible] of Object.entries(visibility)) getElement(id).hidden = !isVisible;
  renderPicker(position.stagedLabels ?? decision?.labels ?? []);
}
