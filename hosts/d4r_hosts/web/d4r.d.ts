/** Runs a model that `d4r export --format web` wrote, on WebGPU. */

/** A file, an image, a canvas, a video, a video frame, an ImageBitmap or ImageData. */
export type Source = ImageBitmapSource;

export interface LoadOptions {
  /** The bytes of GPU memory that a frame may take. A larger frame runs in tiles. By default it is 1 GiB. */
  memory?: number;
  /** The longest side of a tile, in the input's pixels, before its overlap. By default it is as long as fits. */
  tile?: number;
}

export interface RunOptions {
  /** The named values of the model or its effects. Those left out are as in `Model.values`. */
  values?: Record<string, number>;
  /** Aborting it stops the run, which then rejects with the signal's reason. */
  signal?: AbortSignal;
  /** Each stage's share goes from 0 to 1. A model compiles when it first needs a kernel. */
  onProgress?: (stage: "compiling" | "running", share: number) => void;
}

export interface Model {
  readonly name: string;
  readonly architecture: string;
  readonly licence: string | null;
  /** A result is so many times as wide and as high as its source. */
  readonly scale: number;
  /** The named values that it takes, with their defaults. */
  readonly values: Readonly<Record<string, number>>;
  /** The device, as far as the browser names it. */
  readonly device: { name: string; isSoftware: boolean };
  /** Gives a picture's result, with its alpha. Calls take their turns. */
  run(source: Source, options?: RunOptions): Promise<ImageData>;
  /** Shows an opaque frame's result in a canvas, which it resizes. The pixels stay on the GPU. */
  draw(source: Source, canvas: HTMLCanvasElement | OffscreenCanvas, options?: RunOptions): Promise<void>;
  /** Frees the device. */
  destroy(): void;
}

export type ErrorCode =
  /** The browser has no WebGPU, or offers no device. */
  | "no-webgpu"
  /** The model's files are missing, damaged, or of another version. */
  | "bad-model"
  /** The source is no picture, or does not suit the model. */
  | "bad-picture"
  /** An option or a named value is wrong. */
  | "bad-value"
  /** The picture does not fit, even in tiles. */
  | "too-large"
  /** The device is gone. Load the model again. */
  | "device-lost"
  /** The device refused a kernel or a command. */
  | "failed";

/** Its message is a sentence that can be shown to the user. */
export class D4rError extends Error {
  constructor(code: ErrorCode, message: string);
  readonly code: ErrorCode;
}

/** Opens a device for the model whose `model.json` is at this address. */
export function load(address: string | URL, options?: LoadOptions): Promise<Model>;
