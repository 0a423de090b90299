// Cuts a frame that passes the device's limits into segments of steps, and each segment into tiles.
// A tile runs like a small picture. Only the part that no cut edge has spoilt is kept, so the result is exact.

import { assignBuffers, evaluate, roundUp, sum } from "./sizes.js";

/** @import { Limits, Pair, Program, Segment, Span } from "./types.js" */

// A GPU does about so many floating-point operations in the time that these take.
const COSTS = { deviceByte: 30, hostByte: 2000, launch: 2e8 };

/** One axis of a segment. Windows start at multiples of the period, and end as far past one as the picture. */
class Ruler {
  /**
   * @param {number} length
   * @param {number} period
   * @param {Pair} halo
   * @param {number} shortest
   */
  constructor(length, period, halo, shortest) {
    this.length = length;
    this.period = period;
    this.before = roundUp(halo[0] - 1e-6, period);
    this.overlap = this.before + roundUp(halo[1] - 1e-6, period) + (length % period);
    this.leastStep = roundUp(Math.max(shortest - this.overlap, 1), period);
  }

  /** Returns the window of tiles that advance by about this step. @param {number} step */
  window(step) {
    return Math.min(this.length, Math.max(roundUp(step, this.period), this.leastStep) + this.overlap);
  }

  /** @param {number} window */
  count(window) {
    return window === this.length ? 1 : Math.ceil((this.length - window) / (window - this.overlap)) + 1;
  }

  /** Returns the shortest window that needs no more tiles than this one, or 0. @param {number} longest */
  fitting(longest) {
    if (longest >= this.length) return this.length;
    const window = this.window(Math.floor((longest - this.overlap) / this.period) * this.period);
    return window > longest ? 0 : this.window((this.length - this.overlap) / this.count(window));
  }

  /** The last window slides inward, since a network must see the picture's true edge. @param {number} window */
  spans(window) {
    /** @type {Span[]} */
    const spans = [];
    for (let start = 0; start < this.length; start = spans[spans.length - 1].stop) {
      const origin = Math.min(Math.max(start - this.before, 0), this.length - window);
      const end = origin + window;
      spans.push({ origin, start, stop: end === this.length ? end : end - this.overlap + this.before });
    }
    return spans;
  }
}

/**
 * Returns the window that repeats the least work, of those with at most this share of the pixels.
 * @param {Ruler[]} rulers
 * @param {number} share
 * @param {number} side
 */
function bestWindow([across, down], share, side) {
  const area = share * across.length * down.length;
  const [widest, tallest] = [across.window(side), down.window(side)];
  /** @type {{window: Pair, tiles: number, pixels: number} | undefined} */
  let best;
  for (const most of [widest, across.window(1), area / tallest, Math.sqrt(area), Math.sqrt(2 * area)]) {
    const width = across.fitting(Math.min(most, widest));
    const height = width && down.fitting(Math.min(area / width, tallest));
    if (!height) continue;
    const tiles = across.count(width) * down.count(height);
    const pixels = tiles * width * height;
    if (!best || pixels + 64 * tiles < best.pixels + 64 * best.tiles) best = { window: [width, height], tiles, pixels };
  }
  return best;
}

/** What each step needs if it runs on the whole of one picture. */
class Survey {
  /**
   * @param {Program} program
   * @param {Pair} size
   */
  constructor(program, size) {
    const numbers = evaluate(program, size);
    this.program = program;
    this.size = size;
    this.bytes = program.tensors.map((each) => numbers[each.bytes]);
    this.flops = program.steps.map((each) => numbers[each.flops]);
    /** The step that reads each tensor last. None reads the result. */
    this.dies = program.tensors.map(() => Infinity);
    for (const [at, step] of program.steps.entries()) for (const each of step.reads) this.dies[each] = at;
  }

  /** @param {number[]} tensors */
  total(tensors) {
    return sum(tensors.map((each) => this.bytes[each]));
  }

  /**
   * Yields the ever longer segments that start at a step, each in its best tiles, as long as any fit.
   * @param {number} first
   * @param {Limits} limits
   */
  *segmentsFrom(first, limits) {
    const { steps, tensors, boundaries, period, shortest } = this.program;
    /** @type {Map<number, Pair[]>} Along each axis, so many pixels are wrong at a window's start and end. */
    const spoilt = new Map();
    /** @type {Set<number>} */
    const entering = new Set();
    const isWhole = [false, false];
    /** @type {(tensors: number[], axis: number, end: number, more?: (tensor: number) => number) => number} */
    const worst = (given, axis, end, more = () => 0) =>
      Math.max(0, ...given.map((each) => (spoilt.get(each)?.[axis][end] ?? 0) + more(each)));
    /** @type {number[]} */
    let writes = [];
    let [share, work, peak] = [Infinity, 0, 0];
    for (let at = first; at < steps.length; at++) {
      const step = steps[at];
      const touched = [...step.reads, ...step.writes];
      for (const each of step.reads) if (!spoilt.has(each)) entering.add(each);
      const halos = step.halos.map((halo, axis) => {
        isWhole[axis] ||= !halo;
        return /** @type {Pair} */ ([0, 1].map((end) => worst(step.reads, axis, end) + (halo?.[end] ?? 0)));
      });
      for (const each of step.writes) spoilt.set(each, halos);
      peak = Math.max(peak, this.total([...writes, ...step.writes]));
      const memory = peak + this.total([...entering]);
      writes = [...writes, ...step.writes].filter((each) => this.dies[each] > at);
      const largest = Math.max(...touched.map((each) => this.bytes[each]));
      share = Math.min(share, limits.memory / memory, limits.buffer / largest, limits.flops / this.flops[at]);
      work += this.flops[at] + COSTS.deviceByte * this.total(touched);
      if (!boundaries.includes(at + 1)) continue;

      const rulers = this.size.map((length, axis) => {
        const varying = writes.filter((each) => tensors[each].ratios[axis][0]);
        const after = worst(varying, axis, 1, (each) => tensors[each].lost[axis]);
        const least = isWhole[axis] || !varying.length ? length : shortest;
        return new Ruler(length, period, [worst(varying, axis, 0), after], least);
      });
      const best = bestWindow(rulers, share, limits.side);
      if (!best) return;
      const reads = [...entering];
      const repeats = best.pixels / (this.size[0] * this.size[1]);
      const copies = COSTS.hostByte * this.total([...reads, ...writes]);
      const cost = repeats * (work + copies) + COSTS.launch * best.tiles * (at + 10 - first);
      yield { first, stop: at + 1, reads, writes, window: best.window, rulers, cost };
    }
  }

  /**
   * Returns the cheapest chain of segments that seems to be within the limits.
   * @param {Limits} limits
   * @returns {Segment[] | undefined}
   */
  cheapest(limits) {
    /** @type {Map<number, {cost: number, segments: (Omit<Segment, "columns" | "rows"> & {rulers: Ruler[]})[]}>} */
    const routes = new Map([[0, { cost: 0, segments: [] }]]);
    for (const first of this.program.boundaries) {
      const earlier = routes.get(first);
      if (!earlier) continue;
      for (const segment of this.segmentsFrom(first, limits)) {
        const cost = earlier.cost + segment.cost;
        if (cost < (routes.get(segment.stop)?.cost ?? Infinity)) {
          routes.set(segment.stop, { cost, segments: [...earlier.segments, segment] });
        }
      }
    }
    return routes.get(this.program.steps.length)?.segments.map(({ rulers, ...segment }) => ({
      ...segment,
      columns: rulers[0].spans(segment.window[0]),
      rows: rulers[1].spans(segment.window[1]),
    }));
  }
}

/**
 * Returns how many times over a segment's real needs are each limit.
 * @param {Program} program
 * @param {Segment} segment
 * @param {Limits} limits
 */
function excess(program, segment, limits) {
  const numbers = evaluate(program, segment.window);
  const bytes = [...new Set(assignBuffers(program, segment, numbers).values())].map((each) => each.bytes);
  const grids = program.steps.slice(segment.first, segment.stop).flatMap((step) => step.sizes.slice(0, 3));
  return {
    memory: sum(bytes) / limits.memory,
    buffer: Math.max(...bytes) / limits.buffer,
    side: Math.max(...grids.map((each) => numbers[each])) / limits.grid,
  };
}

/**
 * Returns the segments that do the least work within the limits, if any are within them.
 * @param {Program} program
 * @param {Pair} size
 * @param {Limits} limits
 */
export function cut(program, size, limits) {
  const survey = new Survey(program, size);
  const aim = { ...limits, side: Math.min(limits.side, Math.max(...size)) };
  // The search only estimates the needs, so it aims lower each time that they prove too high.
  for (let attempt = 0; attempt < 40; attempt++) {
    // What cannot be cut is better off with a long launch than with none.
    const segments = survey.cheapest(aim) ?? survey.cheapest({ ...aim, flops: Infinity });
    if (!segments) break;
    const excesses = segments.map((each) => excess(program, each, limits));
    const names = /** @type {const} */ (["memory", "buffer", "side"]);
    const passed = names.filter((name) => excesses.some((each) => each[name] > 1));
    if (!passed.length) return segments;
    for (const name of passed) aim[name] *= 0.8;
  }
  return undefined;
}
