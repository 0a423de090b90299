/** What the files under `model/` hold. Pairs are x and then y. */

export type Pair = [number, number];

/** `model.json`. */
export interface Manifest {
  version: number;
  name: string;
  architecture: string;
  licence: string | null;
  scale: number;
  /** It takes so many, and gives so many. */
  channels: Pair;
  /** If this is set, a grey picture's result is made grey. */
  keepsGrey: boolean;
  values: Record<string, number>;
  /** These values cannot be 0. */
  divisors: string[];
  /** It links the values `t` and `frame_num`. */
  framesASecond: number;
  weightBytes: number;
}

/** A row's place among a program's `formulas`. */
export type Formula = number;

export type Row =
  /** The window's size, its origin and the picture's size, in the input's pixels, are given as 0 to 5. */
  | ["given", number]
  | ["number", number]
  /** Division rounds down. */
  | ["add" | "multiply" | "divide" | "max", Formula, Formula];

export interface Tensor {
  width: Formula;
  height: Formula;
  rowBytes: Formula;
  bytes: Formula;
  pixelBytes: number;
  /** Along each axis, its pixels for each of the input's, as a numerator and a denominator. */
  ratios: [Pair, Pair];
  /** Along each axis, it ends so many of the input's pixels early. */
  lost: Pair;
}

/** One launch. It names tensors by their places. */
export interface Step {
  kernel: string;
  /** Each is a tensor, an offset and a size in the weights, or a buffer of the host's. */
  bindings: (number | Pair | "sizes" | "frame" | "overflow")[];
  /** These are the words of its `sizes` buffer. The first three are its grid. */
  sizes: Formula[];
  reads: number[];
  writes: number[];
  flops: Formula;
  /** Along each axis it spoils so many more pixels at a window's start and end. Null needs the whole axis. */
  halos: [Pair | null, Pair | null];
}

/** `PLANE-DEVICE-PRECISION.json`. Its first step reads RGBA bytes, and its last writes them. */
export interface Program {
  formulas: Row[];
  tensors: Tensor[];
  steps: Step[];
  /** A segment may start or end before each of these steps. */
  boundaries: number[];
  /** A window starts at a multiple of this, and is at least `shortest` pixels long. */
  period: number;
  shortest: number;
  frameBytes: number;
  /** Each named value is an f32 at this offset in the `frame` buffer. */
  values: Record<string, number>;
}

export interface Limits {
  memory: number;
  buffer: number;
  grid: number;
  /** One launch, and one submission, may do so much work. */
  flops: number;
  side: number;
}

/** One tile along one axis, in the input's pixels: where its window starts, and the range that it keeps. */
export interface Span {
  origin: number;
  start: number;
  stop: number;
}

/** Steps that run together on each tile. */
export interface Segment {
  first: number;
  stop: number;
  reads: number[];
  writes: number[];
  window: Pair;
  columns: Span[];
  rows: Span[];
}

/** A tensor's window in a buffer. */
export interface Window {
  buffer: GPUBuffer;
  size: Pair;
  rowBytes: number;
}

/** Holds a whole tensor, of which the device sees a window at a time. */
export interface Store {
  upload(encoder: GPUCommandEncoder, window: Window, origin: Pair): void;
  /** Whoever submits the encoder then calls the function that this returns. */
  download(
    encoder: GPUCommandEncoder,
    window: Window,
    crop: { start: Pair; size: Pair; destination: Pair },
  ): () => Promise<void>;
}
