// A picture's pixels on the host: reading them exactly, and what alpha and grey need.

import { D4rError } from "./errors.js";
import { roundUp } from "./sizes.js";
import { createBuffer, createTexture, hostStore } from "./stores.js";

/** @import { Pair } from "./types.js" */

/** Every device has textures of this side. */
const BLOCK = 4096;
/** Visible colours spread so many pixels under clear ones. */
const SPREAD = 8;

/**
 * Takes what a source shows now, upright, and with its colour not multiplied by its alpha.
 * @param {ImageBitmapSource} source
 */
export async function snapshot(source) {
  try {
    return await createImageBitmap(source, { premultiplyAlpha: "none" });
  } catch {
    throw new D4rError("bad-picture", "This is no picture that the browser can read. Try a PNG, JPEG or WebP.");
  }
}

/**
 * A 2D canvas would multiply the colour by alpha, and so lose it. A texture does not.
 * @param {GPUDevice} device
 * @param {ImageBitmap} bitmap
 */
export async function readPixels(device, bitmap) {
  const { width, height } = bitmap;
  const picture = new ImageData(width, height);
  const store = hostStore(device, picture.data, width, 4);
  const texture = createTexture(device, [Math.min(width, BLOCK), Math.min(height, BLOCK)]);
  const rowBytes = roundUp(4 * texture.width, 256);
  const buffer = createBuffer(device, rowBytes * texture.height);
  try {
    for (let y = 0; y < height; y += BLOCK) {
      for (let x = 0; x < width; x += BLOCK) {
        /** @type {Pair} */
        const size = [Math.min(BLOCK, width - x), Math.min(BLOCK, height - y)];
        device.queue.copyExternalImageToTexture({ source: bitmap, origin: [x, y] }, { texture }, size);
        const encoder = device.createCommandEncoder();
        encoder.copyTextureToBuffer({ texture }, { buffer, bytesPerRow: rowBytes }, size);
        const read = store.download(encoder, { buffer, size, rowBytes }, { start: [0, 0], size, destination: [x, y] });
        device.queue.submit([encoder.finish()]);
        await read();
      }
    }
  } finally {
    texture.destroy();
    buffer.destroy();
  }
  return picture;
}

/** @param {ImageData} picture */
export function isOpaque({ data }) {
  for (let at = 3; at < data.length; at += 4) if (data[at] < 255) return false;
  return true;
}

/** @param {ImageData} picture */
export function isGrey({ data }) {
  for (let at = 0; at < data.length; at += 4) if (data[at] !== data[at + 1] || data[at] !== data[at + 2]) return false;
  return true;
}

/** Replaces each colour by its luma. @param {ImageData} picture */
export function makeGrey({ data }) {
  for (let at = 0; at < data.length; at += 4) {
    data[at] = data[at + 1] = data[at + 2] = 0.299 * data[at] + 0.587 * data[at + 1] + 0.114 * data[at + 2];
  }
}

/**
 * Spreads visible colours under the nearest clear pixels, ring by ring, so that a network sees no stray ones.
 * @param {ImageData} picture
 */
export function replaceHidden({ data, width, height }) {
  // Each pixel has the ring in which its colour became known, from 1, or 0. There is a border of one pixel.
  const pitch = width + 2;
  const rings = new Uint8Array(pitch * (height + 2));
  const steps = [-1, 0, 1].flatMap((down) =>
    [-1, 0, 1].map((across) => [down * pitch + across, 4 * (down * width + across)]),
  );
  /** @type {(visit: (place: number, at: number) => void) => void} */
  const eachPixel = (visit) => {
    for (let y = 0; y < height; y++)
      for (let x = 0; x < width; x++) visit((y + 1) * pitch + x + 1, 4 * (y * width + x));
  };
  eachPixel((place, at) => {
    rings[place] = data[at + 3] ? 1 : 0;
  });
  for (let ring = 2; ring <= SPREAD + 1; ring++) {
    eachPixel((place, at) => {
      if (rings[place]) return;
      let [red, green, blue, count] = [0, 0, 0, 0];
      for (const step of steps) {
        const known = rings[place + step[0]];
        if (!known || known === ring) continue;
        red += data[at + step[1]];
        green += data[at + step[1] + 1];
        blue += data[at + step[1] + 2];
        count++;
      }
      if (!count) return;
      data.set([red / count, green / count, blue / count], at);
      rings[place] = ring;
    });
  }
}

/**
 * @param {ImageData} picture
 * @param {ImageData} alpha Its red becomes the picture's alpha.
 */
export function setAlpha({ data }, { data: alpha }) {
  for (let at = 0; at < data.length; at += 4) data[at + 3] = alpha[at];
}
