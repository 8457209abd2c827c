// Converts a model's outputs to a result with the keys of the response of POST /predict, as
// plantmodels/inference/predictions.py does.
import {sum} from "./arrays.js";

// `severityProbabilities` are those of the frame, or undefined if the model has no such output.
export function createResult({probabilities, oodScore}, severityProbabilities, metadata) {
  const ranking = metadata.classes
    .map((label, index) => ({label, index, probability: probabilities[index]}))
    .sort((left, right) => right.probability - left.probability);
  const {reportedClasses, certainty} = applyLabelRule(ranking, metadata.additional_labels);
  const [label, ...additionalLabels] = reportedClasses.map(entry => entry.label);
  const confidence = certainty * sum(reportedClasses.map(entry => entry.probability));
  return {
    label,
    confidence,
    status: getStatus(confidence, oodScore, metadata.status),
    additional_labels: additionalLabels,
    severity: severityProbabilities ? findMedianGrade(severityProbabilities, metadata.severity_grades) : "",
    guesses: ranking.slice(0, metadata.web.guess_count),
    version: metadata.version,
  };
}

// Returns the entries of `ranking` to report, and the probability that each decision on a second
// class is right. `labelRule` is a serialized `LabelRule`, or null.
function applyLabelRule([top, ...others], labelRule) {
  const isCombinable = entry => labelRule?.class_indices.includes(entry.index);
  const candidates = isCombinable(top) ? others.filter(isCombinable) : [];
  const getMargin = entry => Math.log(entry.probability / labelRule.above_probability);
  return {
    reportedClasses: [top, ...candidates.filter(entry => getMargin(entry) > 0)],
    certainty: candidates.reduce((product, entry) => product / (1 + Math.exp(-labelRule.slope * Math.abs(getMargin(entry)))), 1),
  };
}

function getStatus(confidence, oodScore, thresholds) {
  if (oodScore > thresholds.unfamiliar_above_novelty) return "unfamiliar";
  return confidence < thresholds.unsure_below_probability ? "unsure" : "ok";
}

function findMedianGrade(probabilities, grades) {
  return grades.find((_, index) => sum(probabilities.slice(0, index + 1)) >= 0.5);
}
