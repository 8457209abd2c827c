// Reductions of arrays of numbers, under NumPy's names.
export const sum = values => values.reduce((total, value) => total + value, 0);
export const mean = values => sum(values) / values.length;
export const dot = (left, right) => sum(left.map((value, index) => value * right[index]));
export const argmax = values => values.indexOf(Math.max(...values));
