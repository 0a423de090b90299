// A loaded model: it picks a program for each picture, and tries again in f32 or in less memory.

import { openDevice } from "./device.js";
import { D4rError } from "./errors.js";
import { fetchFile, fetchModel } from "./files.js";
import { isGrey, isOpaque, makeGrey, readPixels, replaceHidden, setAlpha, snapshot } from "./pixels.js";
import { OutOfMemory, Runner } from "./runner.js";
import { createTexture, hostStore, textureStore } from "./stores.js";
import { cut } from "./tiling.js";

/** @import { LoadOptions, Model, RunOptions, Source } from "../d4r.js" */
/** @import { Limits, Manifest, Pair, Program, Segment, Store } from "./types.js" */

/** Browsers make no larger ImageData. */
const MOST_PIXELS = 2 ** 28;
const LARGEST_F32 = 3.4e38;

/**
 * @param {string | URL} address
 * @param {LoadOptions} [options]
 * @returns {Promise<Model>}
 */
export async function load(address, { memory = 2 ** 30, tile = Infinity } = {}) {
  if (!(memory >= 1 && tile >= 1)) throw new D4rError("bad-value", "`memory` and `tile` must be positive numbers.");
  const base = new URL(address, location.href);
  const { device, name, isSoftware, limits } = await openDevice();
  try {
    const { manifest, weights } = await fetchModel(base);
    const runner = new Runner(device, weights, limits.flops / 2);
    return new LoadedModel(base, manifest, runner, { name, isSoftware }, { ...limits, memory, side: tile });
  } catch (error) {
    device.destroy();
    throw error;
  }
}

/** @implements {Model} */
class LoadedModel {
  #base;
  #manifest;
  #runner;
  #limits;
  #precision = "f16";
  /** @type {Record<string, {program: Program, key?: string, segments?: Segment[]}>} With its latest tiling. */
  #programs = {};
  /** @type {GPUTexture[]} The source and the result of the latest `draw`. */
  #textures = [];
  /** @type {Promise<unknown>} */
  #turn = Promise.resolve();

  /**
   * @param {URL} base
   * @param {Manifest} manifest
   * @param {Runner} runner
   * @param {Model["device"]} device
   * @param {Limits} limits
   */
  constructor(base, manifest, runner, device, limits) {
    this.#base = base;
    this.#manifest = manifest;
    this.#runner = runner;
    this.#limits = limits;
    this.name = manifest.name;
    this.architecture = manifest.architecture;
    this.licence = manifest.licence;
    this.scale = manifest.scale;
    this.values = Object.freeze({ ...manifest.values });
    this.device = device;
  }

  /**
   * @param {Source} source
   * @param {RunOptions} [options]
   */
  run(source, options = {}) {
    return this.#inTurn(source, async (bitmap, size, [width, height]) => {
      const { device } = this.#runner;
      const { channels, keepsGrey } = this.#manifest;
      if (width * height > MOST_PIXELS) throw tooLarge(size, `its result would pass ${MOST_PIXELS} pixels`);
      const picture = await readPixels(device, bitmap);
      const hasAlpha = !isOpaque(picture);
      if (hasAlpha && channels[0] !== 4) replaceHidden(picture);
      const wasGrey = isGrey(picture);
      if (channels[0] === 1 && !wasGrey) throw new D4rError("bad-picture", "This model takes only grey pictures.");

      const planes = hasAlpha && channels[1] !== 4 ? ["colour", "alpha"] : ["colour"];
      const results = planes.map(() => new ImageData(width, height));
      for (const [at, plane] of planes.entries()) {
        const [from, to] = [picture, results[at]].map((each) => hostStore(device, each.data, each.width, 4));
        await this.#runPlane(plane, size, from, to, options, (share) => (at + share) / planes.length);
      }
      if (wasGrey && keepsGrey) makeGrey(results[0]);
      if (results[1]) setAlpha(results[0], results[1]);
      return results[0];
    });
  }

  /**
   * @param {Source} source
   * @param {HTMLCanvasElement | OffscreenCanvas} canvas
   * @param {RunOptions} [options]
   */
  draw(source, canvas, options = {}) {
    return this.#inTurn(source, async (bitmap, size, large) => {
      const { device } = this.#runner;
      const longest = device.limits.maxTextureDimension2D;
      if (Math.max(...large) > longest) throw tooLarge(size, `a canvas has at most ${longest} pixels a side`);
      const context = /** @type {GPUCanvasContext | null} */ (canvas.getContext("webgpu"));
      if (!context) throw new D4rError("bad-value", "This canvas has another kind of context. Give a new one.");
      if (this.#textures[0]?.width !== size[0] || this.#textures[0].height !== size[1]) {
        for (const each of this.#textures) each.destroy();
        this.#textures = [size, large].map((each) => createTexture(device, each));
      }
      const [from, to] = this.#textures;
      device.queue.copyExternalImageToTexture({ source: bitmap }, { texture: from }, size);
      await this.#runPlane("colour", size, textureStore(from), textureStore(to), options, (share) => share);

      if (canvas.width !== large[0] || canvas.height !== large[1]) [canvas.width, canvas.height] = large;
      context.configure({ device, format: "rgba8unorm", usage: GPUTextureUsage.COPY_DST });
      const encoder = device.createCommandEncoder();
      encoder.copyTextureToTexture({ texture: to }, { texture: context.getCurrentTexture() }, large);
      device.queue.submit([encoder.finish()]);
    });
  }

  destroy() {
    this.#runner.device.destroy();
  }

  /**
   * Takes the source's picture at once, and works on it after all earlier calls.
   * @template T
   * @param {Source} source
   * @param {(bitmap: ImageBitmap, size: Pair, resultSize: Pair) => Promise<T>} work
   */
  #inTurn(source, work) {
    const { device } = this.#runner;
    const earlier = this.#turn;
    const finished = snapshot(source).then(async (bitmap) => {
      const { width, height } = bitmap;
      await earlier;
      device.pushErrorScope("validation");
      const [outcome] = await Promise.allSettled([
        work(bitmap, [width, height], [width * this.scale, height * this.scale]),
      ]);
      bitmap.close();
      const refusal = await device.popErrorScope().catch(() => null);
      if (outcome.status === "fulfilled" && !refusal) return outcome.value;
      const error = outcome.status === "rejected" ? outcome.reason : null;
      // A lost device fails whatever is waiting, and tells of its loss at about that time.
      const loss = await Promise.race([device.lost, new Promise((resolve) => setTimeout(resolve, 50))]);
      if (loss) throw new D4rError("device-lost", "The graphics device was lost. Try again, or try a smaller picture.");
      if (refusal) throw new D4rError("failed", `The graphics device refused the work: ${refusal.message}`);
      if (error instanceof RangeError) throw tooLarge([width, height], "the browser is out of memory");
      throw error;
    });
    this.#turn = Promise.allSettled([earlier, finished]).then(() => {});
    return finished;
  }

  /**
   * @param {string} plane
   * @param {Pair} size
   * @param {Store} source
   * @param {Store} result
   * @param {RunOptions} options
   * @param {(share: number) => number} ofAll It turns a share of this plane into one of the whole run.
   */
  async #runPlane(plane, size, source, result, { values: given = {}, signal, onProgress }, ofAll) {
    const values = this.#valuesOf(given);
    /** @type {NonNullable<RunOptions["onProgress"]>} */
    const tell = (stage, share) => {
      signal?.throwIfAborted();
      onProgress?.(stage, share);
    };
    const report = (/** @type {number} */ share) => tell("running", ofAll(share));
    for (;;) {
      const known = await this.#program(plane, (share) => tell("compiling", share));
      const key = `${size} ${this.#limits.memory}`;
      if (known.key !== key) Object.assign(known, { key, segments: cut(known.program, size, this.#limits) });
      if (!known.segments) throw tooLarge(size, "this model cannot run it in tiles that fit the device");
      report(0);
      try {
        const frame = { size, source, result, values, report };
        if (!(await this.#runner.run(known.program, known.segments, frame))) return;
        if (this.#precision === "f32") return;
        this.#precision = "f32";
      } catch (error) {
        if (!(error instanceof OutOfMemory)) throw error;
        this.#runner.release();
        this.#limits.memory = Math.min(this.#limits.memory, error.bytes) / 2;
      }
    }
  }

  /**
   * Fetches a program, and compiles those of its kernels that are new.
   * @param {string} plane
   * @param {(share: number) => void} report
   */
  async #program(plane, report) {
    const { device, pipelines } = this.#runner;
    const name = `${plane}-${this.device.isSoftware ? "software" : "gpu"}-${this.#precision}.json`;
    if (!this.#programs[name]) {
      /** @type {Program} */
      const program = await fetchFile(new URL(name, this.#base), "json");
      const missing = [...new Set(program.steps.map((step) => step.kernel))].filter((each) => !pipelines[each]);
      let done = 0;
      report(0);
      const compile = async (/** @type {string} */ kernel) => {
        const module = device.createShaderModule({ code: await fetchFile(new URL(kernel, this.#base), "text") });
        pipelines[kernel] = await device
          .createComputePipelineAsync({ layout: "auto", compute: { module } })
          .catch((error) => {
            throw new D4rError("failed", `The graphics device could not compile ${kernel}: ${error.message}`);
          });
        report(++done / missing.length);
      };
      await Promise.all(missing.map(compile));
      this.#programs[name] = { program };
    }
    return this.#programs[name];
  }

  /** @param {Record<string, number>} given */
  #valuesOf(given) {
    const { divisors, framesASecond } = this.#manifest;
    for (const [name, value] of Object.entries(given)) {
      /** @param {string} fault */
      const wrong = (fault) => new D4rError("bad-value", `The value ${name} ${fault}.`);
      if (!Object.hasOwn(this.values, name) && name !== "t" && name !== "frame_num") throw wrong("is not this model's");
      if (typeof value !== "number" || !(Math.abs(value) <= LARGEST_F32)) throw wrong("must be a finite number");
      if (divisors.includes(name) && !Math.fround(value)) throw wrong("cannot be 0");
    }
    return {
      ...this.values,
      ...("t" in given && { frame_num: Math.round(given.t * framesASecond) }),
      ...("frame_num" in given && { t: given.frame_num / framesASecond }),
      ...given,
    };
  }
}

/**
 * @param {Pair} size
 * @param {string} cause
 */
function tooLarge([width, height], cause) {
  return new D4rError("too-large", `A picture of ${width}×${height} is too large: ${cause}. Try a smaller one.`);
}
