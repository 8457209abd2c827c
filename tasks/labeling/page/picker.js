// The list of classes, with its type-ahead search and its number keys.
import {createElement, getElement} from "./dom.js";
import {state} from "./store.js";

const search = getElement("search");
const list = getElement("classes");
let handlers;
let chosenLabels = [];
let highlightIndex = 0;
let renderedKey;

const splitWords = text => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().split(/[\s_:,()-]+/).filter(Boolean);
const isNumberQuery = () => /^\d+$/.test(search.value);
export const getQuery = () => search.value.trim();

// Returns 0 for the exact name, 1 if each query word begins a word, 2 if each occurs, and else -1.
function rankMatch(entry, queryWords) {
  const names = [entry.name, entry.label].map(splitWords);
  const words = names.flat();
  if (names.some(name => name.join(" ") === queryWords.join(" "))) return 0;
  if (queryWords.every(query => words.some(word => word.startsWith(query)))) return 1;
  return queryWords.every(query => words.some(word => word.includes(query))) ? 2 : -1;
}

function findMatches() {
  if (!getQuery()) return state.classes;
  if (isNumberQuery()) return state.classes.filter(entry => entry.key.startsWith(search.value));
  const queryWords = splitWords(search.value);
  return [0, 1, 2].flatMap(rank => state.classes.filter(entry => rankMatch(entry, queryWords) === rank));
}

// Nothing is highlighted until a name is typed, so Enter alone chooses nothing.
const getHighlighted = () => getQuery() && !isNumberQuery() ? findMatches()[highlightIndex] : undefined;

const isRemovable = entry => entry.is_new && !Object.values(state.decisions).some(({labels}) => labels.includes(entry.label));

function createRow(entry, isHighlighted) {
  const button = createElement("button", {title: entry.label, onclick: () => chooseClass(entry.label)});
  button.dataset.label = entry.label;
  button.classList.toggle("highlighted", isHighlighted);
  button.classList.toggle("chosen", chosenLabels.includes(entry.label));
  button.append(createElement("kbd", {textContent: entry.key}), entry.name);
  const row = createElement("div");
  row.append(button);
  if (isRemovable(entry)) {
    const title = `Remove the new class ${entry.name}`;
    row.append(createElement("button", {textContent: "✕", title, ariaLabel: title, onclick: () => handlers.removeClass(entry.label)}));
  }
  return row;
}

function chooseClass(label) {
  clearQuery();
  handlers.chooseClass(label);
}

export function renderPicker(labels = chosenLabels) {
  chosenLabels = labels;
  // Replacing a button between a press and its release would lose the click.
  const key = JSON.stringify([state.classes, state.classes.map(isRemovable), chosenLabels, search.value, highlightIndex]);
  if (key === renderedKey) return;
  renderedKey = key;
  const highlighted = getHighlighted();
  const rows = findMatches().map(entry => createRow(entry, entry === highlighted));
  const emptyText = state.classes.length ? "No class matches." : "There are no classes yet. Add each with “New class”.";
  list.replaceChildren(...rows.length ? rows : [createElement("p", {textContent: emptyText})]);
  list.querySelector(".highlighted")?.scrollIntoView({block: "nearest"});
}

export function clearQuery() {
  search.value = "";
  highlightIndex = 0;
  renderPicker();
}

export function moveHighlight(step) {
  highlightIndex = Math.max(0, Math.min(highlightIndex + step, findMatches().length - 1));
  renderPicker();
}

export function submitQuery() {
  const highlighted = getHighlighted();
  if (highlighted) chooseClass(highlighted.label);
  else if (getQuery() && !isNumberQuery()) handlers.proposeClass(getQuery());
}

export function initializePicker(pickerHandlers) {
  handlers = pickerHandlers;
  search.oninput = () => {
    highlightIndex = 0;
    const numberedClass = state.classes.find(entry => entry.key === search.value);
    if (numberedClass) chooseClass(numberedClass.label);
    else if (isNumberQuery() && !findMatches().length) clearQuery();
    else renderPicker();
  };
}
