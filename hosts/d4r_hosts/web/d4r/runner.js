// Runs a program's segments on a device, tile by tile.

import { assignBuffers, evaluate, roundUp, sum } from "./sizes.js";
import { createBuffer, hostStore, readBack } from "./stores.js";

/** @import { Pair, Program, Segment, Span, Store, Tensor, Window } from "./types.js" */

/** A binding starts at a multiple of this many bytes. */
const ALIGNMENT = 256;

/**
 * @typedef {object} Frame
 * @property {Pair} size
 * @property {Store} source
 * @property {Store} result
 * @property {Record<string, number>} values
 * @property {(share: number) => void} report It may throw, to stop the frame.
 */

/** The buffers and bind groups of one segment. They serve all of its tiles, and later frames of that size. */
class Linked {
  /**
   * @param {Runner} runner
   * @param {Program} program
   * @param {Segment} segment
   */
  constructor({ device, weights, overflow, pipelines }, program, segment) {
    const numbers = evaluate(program, segment.window);
    const steps = program.steps.slice(segment.first, segment.stop);
    const assigned = assignBuffers(program, segment, numbers);
    const buffers = new Map([...new Set(assigned.values())].map((each) => [each, createBuffer(device, each.bytes)]));
    const blocks = steps.map((step) => roundUp(4 * step.sizes.length, ALIGNMENT));
    this.segment = segment;
    this.sizes = createBuffer(device, sum(blocks));
    this.frame = createBuffer(device, program.frameBytes);
    this.buffers = [this.sizes, this.frame, ...buffers.values()];

    /** @type {Record<number, Window>} */
    this.windows = {};
    for (const [tensor, need] of assigned) {
      const { width, height, rowBytes } = program.tensors[tensor];
      const buffer = /** @type {GPUBuffer} */ (buffers.get(need));
      this.windows[tensor] = { buffer, size: [numbers[width], numbers[height]], rowBytes: numbers[rowBytes] };
    }

    let end = 0;
    this.launches = steps.map((step, at) => {
      const sizes = { buffer: this.sizes, offset: end, size: 4 * step.sizes.length };
      const named = { sizes, frame: { buffer: this.frame }, overflow: { buffer: overflow } };
      const entries = step.bindings.map((each, binding) => {
        if (typeof each === "string") return { binding, resource: named[each] };
        if (typeof each === "number") return { binding, resource: { buffer: this.windows[each].buffer } };
        return { binding, resource: { buffer: weights, offset: each[0], size: roundUp(each[1], 16) } };
      });
      end += blocks[at];
      const pipeline = pipelines[step.kernel];
      const group = device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
      return { step, pipeline, group, offset: sizes.offset };
    });
  }

  destroy() {
    for (const each of this.buffers) each.destroy();
  }
}

/**
 * Returns where a tile's window starts in a tensor, and what it keeps.
 * @param {Tensor} tensor
 * @param {Span[]} spans
 * @param {Pair} size The picture's.
 * @param {number[]} wholes The formulas' values for the whole picture.
 */
function place(tensor, spans, size, wholes) {
  const [x, y] = spans.map((span, axis) => {
    const [times, over] = tensor.ratios[axis];
    const whole = wholes[axis ? tensor.height : tensor.width];
    const [origin, start, stop] = [span.origin, span.start, span.stop].map((each) => Math.ceil((each * times) / over));
    return { origin, start, length: (span.stop === size[axis] || !times ? whole : Math.min(stop, whole)) - start };
  });
  /** @type {(read: (axis: typeof x) => number) => Pair} */
  const pair = (read) => [read(x), read(y)];
  return {
    origin: pair((each) => each.origin),
    start: pair((each) => each.start - each.origin),
    size: pair((each) => each.length),
    destination: pair((each) => each.start),
  };
}

export class Runner {
  /** @type {Record<string, GPUComputePipeline>} The caller puts each program's kernels here. */
  pipelines = {};
  /** @type {Linked | undefined} */
  #linked;
  /** @type {Promise<unknown>[]} What the device or the host still has to finish, oldest first. */
  #pending = [];

  /**
   * @param {GPUDevice} device
   * @param {ArrayBuffer} weights
   * @param {number} batchFlops One submission does about so much work.
   */
  constructor(device, weights, batchFlops) {
    this.device = device;
    this.batchFlops = batchFlops;
    this.weights = createBuffer(device, Math.max(weights.byteLength, 16));
    this.overflow = createBuffer(device, 16);
    device.queue.writeBuffer(this.weights, 0, weights);
  }

  /**
   * Returns whether a value left the range of f16, which spoils the result.
   * @param {Program} program
   * @param {Segment[]} segments
   * @param {Frame} frame
   */
  async run(program, segments, frame) {
    const { device } = this;
    const wholes = evaluate(program, frame.size);
    const lastReads = new Map(segments.flatMap((segment) => segment.reads.map((each) => [each, segment])));
    /** @type {Record<number, Store>} */
    const stores = { [program.steps[0].reads[0]]: frame.source };
    stores[program.steps[program.steps.length - 1].writes[0]] = frame.result;
    const values = new Float32Array(program.frameBytes / 4);
    for (const [name, offset] of Object.entries(program.values)) values[offset / 4] = frame.values[name];
    const progress = this.#progress(program, segments, frame);

    device.queue.writeBuffer(this.overflow, 0, new Uint32Array(1));
    try {
      for (const segment of segments) {
        await this.#settle(0);
        for (const each of segment.writes) {
          const { width, height, pixelBytes } = program.tensors[each];
          const bytes = wholes[width] * wholes[height] * pixelBytes;
          stores[each] ??= hostStore(device, new Uint8Array(bytes), wholes[width], pixelBytes);
        }
        const linked = await this.#link(program, segment);
        device.queue.writeBuffer(linked.frame, 0, values);
        for (const spans of segment.rows.flatMap((row) => segment.columns.map((column) => [column, row]))) {
          const numbers = evaluate(program, segment.window, [spans[0].origin, spans[1].origin], frame.size);
          await this.#runTile(linked, numbers, stores, progress, (each) =>
            place(program.tensors[each], spans, frame.size, wholes),
          );
        }
        for (const each of segment.reads) if (lastReads.get(each) === segment) delete stores[each];
      }
      const encoder = device.createCommandEncoder();
      const reading = readBack(device, encoder, this.overflow, 4);
      device.queue.submit([encoder.finish()]);
      const [hasOverflowed] = await Promise.all([reading((bytes) => bytes.some(Boolean)), this.#settle(0)]);
      return hasOverflowed;
    } finally {
      await Promise.allSettled(this.#pending.splice(0));
    }
  }

  /** Frees the latest segment's buffers. */
  release() {
    this.#linked?.destroy();
    this.#linked = undefined;
  }

  /**
   * Returns a function that takes the work just finished, and reports the share of the frame that is done.
   * @param {Program} program
   * @param {Segment[]} segments
   * @param {Frame} frame
   */
  #progress(program, segments, frame) {
    const total = sum(
      segments.map(({ first, stop, window, columns, rows }) => {
        const numbers = evaluate(program, window);
        return (
          columns.length * rows.length * sum(program.steps.slice(first, stop).map((each) => numbers[each.flops] + 1))
        );
      }),
    );
    let done = 0;
    return (/** @type {number} */ work) => {
      done += work;
      frame.report(done / total);
    };
  }

  /**
   * @param {Program} program
   * @param {Segment} segment
   */
  async #link(program, segment) {
    if (this.#linked?.segment !== segment) {
      this.release();
      this.device.pushErrorScope("out-of-memory");
      this.#linked = new Linked(this, program, segment);
      if (await this.device.popErrorScope()) throw new OutOfMemory(sum(this.#linked.buffers.map((each) => each.size)));
    }
    return this.#linked;
  }

  /**
   * @param {Linked} linked
   * @param {number[]} numbers
   * @param {Record<number, Store>} stores
   * @param {(work: number) => void} progress
   * @param {(tensor: number) => ReturnType<typeof place>} placeOf
   */
  async #runTile({ segment, sizes, launches, windows }, numbers, stores, progress, placeOf) {
    const { device } = this;
    const words = new Uint32Array(sizes.size / 4);
    for (const { step, offset } of launches)
      words.set(
        step.sizes.map((each) => numbers[each]),
        offset / 4,
      );
    device.queue.writeBuffer(sizes, 0, words);

    let encoder = device.createCommandEncoder();
    for (const each of segment.reads) stores[each].upload(encoder, windows[each], placeOf(each).origin);
    for (let at = 0; at < launches.length; encoder = device.createCommandEncoder()) {
      const pass = encoder.beginComputePass();
      let work = 0;
      for (; at < launches.length && work < this.batchFlops; at++) {
        const { step, pipeline, group } = launches[at];
        pass.setPipeline(pipeline);
        pass.setBindGroup(0, group);
        pass.dispatchWorkgroups(numbers[step.sizes[0]], numbers[step.sizes[1]], numbers[step.sizes[2]]);
        work += numbers[step.flops] + 1;
      }
      pass.end();
      const downloads = (at < launches.length ? [] : segment.writes).flatMap((each) => {
        const crop = placeOf(each);
        return Math.min(...crop.size) > 0 ? [stores[each].download(encoder, windows[each], crop)] : [];
      });
      device.queue.submit([encoder.finish()]);
      const finished = Promise.all([device.queue.onSubmittedWorkDone(), ...downloads.map((read) => read())]);
      const reported = finished.then(() => progress(work));
      reported.catch(() => {}); // Its failure is met when its turn comes.
      this.#pending.push(reported);
      await this.#settle(1);
    }
  }

  /** Waits until only so many submissions are in flight. @param {number} most */
  async #settle(most) {
    while (this.#pending.length > most) await this.#pending.shift();
  }
}

/** The device could not allocate a segment's buffers. */
export class OutOfMemory extends Error {
  /** @param {number} bytes */
  constructor(bytes) {
    super(`The device has no ${bytes} bytes free.`);
    this.bytes = bytes;
  }
}
