// Takes a photo and shows its result, which has the keys of the response of POST /predict.
const getElement = id => document.getElementById(id);
// The calibration is not precise enough to report 100% or 0%.
const formatPercent = fraction => fraction > 0.99 ? "over 99%" : fraction < 0.01 ? "under 1%" : `${Math.round(100 * fraction)}%`;
const formatCrops = type => new Intl.ListFormat("en", {type}).format(model.crops.map(crop => crop.toLowerCase()));
const findClass = label => model.classes.find(entry => entry.label === label) ?? {name: label};
let model = {crops: [], classes: []};
let currentFile;

function fillList(id, texts) {
  getElement(id).replaceChildren(...texts.map(textContent => Object.assign(document.createElement("li"), {textContent})));
}

// Sets the text of element `id`, and hides it if `textContent` is empty.
function showText(id, textContent) {
  Object.assign(getElement(id), {textContent, hidden: !textContent});
}

// `description` has the keys of the response of GET /classes.
function showModel(description) {
  model = description;
  const count = `${model.classes.length} conditions`;
  getElement("crops").textContent = `This model knows ${model.crops.length ? `${count} of ${formatCrops("conjunction")}` : count}`;
  fillList("classes", model.classes.map(entry => entry.name));
  getElement("scope").hidden = false;
}

// Returns the kind of result, which sets its color, with its headline and its advice.
function describeResult({status, label, confidence, error}) {
  if (status === "ok") {
    const {name, healthy, diseased} = findClass(label);
    return [healthy ? "healthy" : diseased ? "diseased" : "ok", name, `Confidence: ${formatPercent(confidence)}.`];
  }
  const cropAdvice = model.crops.length && model.crops.length <= 3 ? `Check that it is a leaf of ${formatCrops("disjunction")}.` : "It may be another crop, or no leaf.";
  return [status, ...{
    waiting: ["Looking…", ""],
    unsure: ["Not sure", "Try another photo, or ask an expert."],
    unfamiliar: ["No diagnosis", `This photo is unlike those that the model has learned from. ${cropAdvice}`],
    unreadable: ["This file cannot be read", `Reason: ${error}.`],
    error: ["No answer", error],
  }[status]];
}

function showResult(result) {
  const [kind, headline, advice] = describeResult(result);
  const isOk = result.status === "ok";
  const isUnsure = kind === "unsure";
  // Both qualify the label, which only an `ok` result shows.
  const {additional_labels: additionalLabels = [], severity = ""} = isOk ? result : {};
  const runnersUp = isOk ? result.guesses.slice(1).filter(guess => !additionalLabels.includes(guess.label)) : [];
  const guesses = isUnsure ? result.guesses : runnersUp;
  const additionalNames = additionalLabels.map(label => findClass(label).name).join("; ");
  Object.assign(getElement("result"), {hidden: false}).dataset.status = kind;
  getElement("headline").textContent = headline;
  showText("severity", severity && `Severity: ${severity}`);
  showText("additional-labels", additionalNames && `Also found: ${additionalNames}`);
  getElement("advice").textContent = advice;
  getElement("alternatives").hidden = guesses.length === 0;
  getElement("guesses-title").textContent = isUnsure ? "The likeliest" : "Less likely";
  fillList("guesses", guesses.map(guess => `${findClass(guess.label).name} (${formatPercent(guess.probability)})`));
  getElement("retake").hidden = !isUnsure && kind !== "unfamiliar";
  getElement("source").textContent = result.version ? `${currentFile.name} · model version ${result.version}` : "";
  getElement("headline").scrollIntoView({block: "nearest"});
}

// `diagnoseFile` resolves to a file's result. `showDetails` fills the page's own blocks from one.
function listenForFiles(diagnoseFile, showDetails) {
  function updatePage(result) {
    showDetails(result);
    showResult(result);
  }
  async function handleFile(file) {
    if (!file) return;
    currentFile = file;
    updatePage({status: "waiting"});
    const result = await diagnoseFile(file);
    if (file === currentFile) updatePage(result);
  }
  getElement("inputs").onchange = ({target}) => { handleFile(target.files[0]); target.value = ""; };
  document.ondragover = event => { event.preventDefault(); document.body.className = "over"; };
  document.ondragleave = () => { document.body.className = ""; };
  document.ondrop = event => { event.preventDefault(); document.body.className = ""; handleFile(event.dataTransfer.files[0]); };
}
