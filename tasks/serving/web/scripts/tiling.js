// Refines the prediction on a frame with those on its tiles. plantmodels/inference/tiling.py has
// the same rules, with their reasons. An estimate has `probabilities` and an `oodScore`.
import {argmax, dot, mean, sum} from "./arrays.js";

// Returns the estimate `frame`, revised by `grids`. `predictGrid` resolves to a grid's estimates.
export async function refineWithTiles(frame, grids, predictGrid, metadata) {
  const pooler = new TilePooler(metadata);
  if (!pooler.needsTiles(frame)) return frame;
  let estimate = frame;
  for (const grid of grids) {
    estimate = pooler.poolGrid(estimate, await predictGrid(grid));
    if (!pooler.needsFinerTiles(estimate)) break;
  }
  return estimate;
}

function averageProbabilities(estimates, weights) {
  const total = sum(weights);
  return estimates[0].probabilities.map((_, index) => dot(weights, estimates.map(estimate => estimate.probabilities[index])) / total);
}

class TilePooler {
  constructor(metadata) {
    this.settings = metadata.web.tiling;
    this.oodThreshold = metadata.status.unfamiliar_above_novelty;
    this.confidenceThreshold = metadata.status.unsure_below_probability;
    this.healthyMask = metadata.classes.map(name => metadata.healthy_classes.includes(name));
    this.hasHealthyClass = this.healthyMask.includes(true);
  }

  needsTiles(frame) {
    if (!this.hasHealthyClass) return frame.oodScore > 0;
    return this.isHealthy(frame) || frame.oodScore > this.settings.max_typical_ood_score;
  }

  needsFinerTiles(estimate) {
    const isConfident = Math.max(...estimate.probabilities) >= this.confidenceThreshold;
    return this.isHealthy(estimate) && isConfident && estimate.oodScore <= this.oodThreshold;
  }

  poolGrid(frame, tiles) {
    const meanScore = mean(tiles.map(tile => tile.oodScore));
    if (meanScore < Math.min(this.oodThreshold, frame.oodScore - this.settings.ood_score_margin)) return this.poolTiles(frame, tiles);
    const contradictions = tiles.filter(tile => this.isContradiction(frame, tile));
    if (!contradictions.length) return frame;
    const weights = [contradictions.length, ...contradictions.map(() => 1)];
    return {probabilities: averageProbabilities([frame, ...contradictions], weights), oodScore: frame.oodScore};
  }

  isHealthy(estimate) {
    return this.healthyMask[argmax(estimate.probabilities)];
  }

  getDiseaseProbability(estimate) {
    return sum(estimate.probabilities.filter((_, index) => !this.healthyMask[index]));
  }

  poolTiles(frame, tiles) {
    const weights = this.weighTiles(tiles);
    const scores = tiles.map(tile => tile.oodScore);
    const oodScore = Math.max(mean(scores), dot(weights, scores) / sum(weights));
    const pooled = {probabilities: averageProbabilities(tiles, weights), oodScore};
    if (this.hasHealthyClass) return pooled;
    const frameWeight = this.settings.tie_break_weight;
    return {probabilities: averageProbabilities([frame, pooled], [frameWeight, 1 - frameWeight]), oodScore};
  }

  // The diseased tiles decide, or the least healthy one. Without a healthy class, every predicted
  // class has an equal weight.
  weighTiles(tiles) {
    if (!this.hasHealthyClass) {
      const classIndices = tiles.map(tile => argmax(tile.probabilities));
      return classIndices.map(classIndex => 1 / classIndices.filter(index => index === classIndex).length);
    }
    const diseaseProbabilities = tiles.map(tile => this.getDiseaseProbability(tile));
    const weights = diseaseProbabilities.map(probability => probability > 0.5 ? probability : 0);
    if (!sum(weights)) weights[argmax(diseaseProbabilities)] = 1;
    return weights;
  }

  isContradiction(frame, tile) {
    const minProbability = this.settings.min_contradiction_probability;
    if (this.hasHealthyClass) {
      return this.isHealthy(frame) && tile.oodScore <= this.oodThreshold && this.getDiseaseProbability(tile) > minProbability;
    }
    const opposingProbability = 1 - tile.probabilities[argmax(frame.probabilities)];
    return tile.oodScore < Math.min(this.oodThreshold, frame.oodScore) && opposingProbability > minProbability;
  }
}
