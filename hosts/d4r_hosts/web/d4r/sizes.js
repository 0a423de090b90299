// Works out a program's sizes, and where its tensors lie, for one window.

/** @import { Pair, Program, Segment } from "./types.js" */

/** @type {Record<string, (a: number, b: number) => number>} */
const OPERATORS = {
  add: (a, b) => a + b,
  multiply: (a, b) => a * b,
  divide: (a, b) => Math.floor(a / b),
  max: Math.max,
};

/**
 * @param {number} count
 * @param {number} multiple
 */
export const roundUp = (count, multiple) => Math.ceil(count / multiple) * multiple;

/** @param {number[]} numbers */
export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

/**
 * Returns the value of each formula.
 * @param {Program} program
 * @param {Pair} window
 * @param {Pair} [origin]
 * @param {Pair} [whole]
 */
export function evaluate(program, window, origin = [0, 0], whole = window) {
  const given = [...window, ...origin, ...whole];
  /** @type {number[]} */
  const numbers = [];
  for (const row of program.formulas) {
    if (row[0] === "given") numbers.push(given[row[1]]);
    else if (row[0] === "number") numbers.push(row[1]);
    else numbers.push(OPERATORS[row[0]](numbers[row[1]], numbers[row[2]]));
  }
  return numbers;
}

/**
 * Gives each of a segment's tensors a buffer. Those that never live at the same time may share one.
 * @param {Program} program
 * @param {Segment} segment
 * @param {number[]} numbers
 */
export function assignBuffers(program, { first, stop, reads, writes }, numbers) {
  const steps = program.steps.slice(first, stop);
  const moments = [reads, ...steps.map((step) => [...new Set([...step.reads, ...step.writes])]), writes];
  const lastUse = new Map(moments.flatMap((tensors, at) => tensors.map((tensor) => [tensor, at])));
  /** @type {Map<number, {bytes: number}>} */
  const buffers = new Map();
  /** @type {{bytes: number}[]} */
  const free = [];
  for (const [at, tensors] of moments.entries()) {
    for (const tensor of tensors.filter((each) => !buffers.has(each))) {
      const bytes = numbers[program.tensors[tensor].bytes];
      const buffer = free.sort((a, b) => Math.abs(b.bytes - bytes) - Math.abs(a.bytes - bytes)).pop() ?? { bytes };
      buffer.bytes = Math.max(buffer.bytes, bytes);
      buffers.set(tensor, buffer);
    }
    free.push(...tensors.flatMap((each) => (lastUse.get(each) === at && buffers.get(each)) || []));
  }
  return buffers;
}
