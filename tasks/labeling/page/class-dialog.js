// The dialog that adds a class. A name with warnings takes a second confirmation.
import {getElement} from "./dom.js";
import {loadState, postJson} from "./store.js";

const dialog = getElement("class-dialog");
const nameInput = getElement("class-name");
let isConfirmed = false;
let onAdded;

function showWarnings(warnings, canConfirm) {
  isConfirmed = canConfirm;
  getElement("class-warnings").textContent = warnings.join("\n");
  getElement("class-submit").textContent = canConfirm ? "Add it anyway" : "Add the class";
}

async function submitName() {
  if (!isConfirmed) {
    const {warnings} = await postJson("classes/inspect", nameInput.value);
    if (warnings.length) return showWarnings(warnings, true);
  }
  const result = await postJson("classes/add", nameInput.value);
  await loadState();
  dialog.close();
  onAdded(result);
}

export const isDialogOpen = () => dialog.open;

export function openClassDialog(name, callback) {
  onAdded = callback;
  nameInput.value = name;
  showWarnings([], false);
  dialog.showModal();
}

nameInput.oninput = () => showWarnings([], false);
getElement("class-cancel").onclick = () => dialog.close();
getElement("class-form").onsubmit = event => {
  event.preventDefault();
  submitName().catch(error => showWarnings([error.message], false));
};
