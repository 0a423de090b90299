// The places where whole tensors wait, outside the buffers that kernels use.

import { roundUp } from "./sizes.js";

/** @import { Pair, Store } from "./types.js" */

/**
 * Copies a buffer's first bytes. The function that it returns reads them, once the encoder is submitted.
 * @param {GPUDevice} device
 * @param {GPUCommandEncoder} encoder
 * @param {GPUBuffer} buffer
 * @param {number} bytes
 */
export function readBack(device, encoder, buffer, bytes) {
  const size = roundUp(bytes, 4);
  const staging = device.createBuffer({ size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
  encoder.copyBufferToBuffer(buffer, 0, staging, 0, size);
  /** @type {<T>(read: (bytes: Uint8Array) => T) => Promise<T>} */
  return async (read) => {
    try {
      await staging.mapAsync(GPUMapMode.READ);
      return read(new Uint8Array(staging.getMappedRange()));
    } finally {
      staging.destroy();
    }
  };
}

/**
 * Keeps a tensor in an array, with no padding after its rows.
 * @param {GPUDevice} device
 * @param {Uint8Array | Uint8ClampedArray} array
 * @param {number} width
 * @param {number} pixelBytes
 * @returns {Store}
 */
export function hostStore(device, array, width, pixelBytes) {
  /** @type {(corner: Pair, row: number) => number} */
  const offset = ([x, y], row) => ((y + row) * width + x) * pixelBytes;
  return {
    upload(_, { buffer, size, rowBytes }, origin) {
      const rows = new Uint8Array(roundUp(rowBytes * size[1], 4));
      for (let row = 0; row < size[1]; row++) {
        const start = offset(origin, row);
        rows.set(array.subarray(start, start + size[0] * pixelBytes), row * rowBytes);
      }
      device.queue.writeBuffer(buffer, 0, rows);
    },
    download(encoder, { buffer, rowBytes }, { start, size, destination }) {
      const reading = readBack(device, encoder, buffer, rowBytes * (start[1] + size[1]));
      return () =>
        reading((rows) => {
          for (let row = 0; row < size[1]; row++) {
            const first = (start[1] + row) * rowBytes + start[0] * pixelBytes;
            array.set(rows.subarray(first, first + size[0] * pixelBytes), offset(destination, row));
          }
        });
    },
  };
}

/**
 * Keeps an RGBA picture in a texture.
 * @param {GPUTexture} texture
 * @returns {Store}
 */
export function textureStore(texture) {
  return {
    upload(encoder, { buffer, size, rowBytes }, origin) {
      encoder.copyTextureToBuffer({ texture, origin }, { buffer, bytesPerRow: rowBytes }, size);
    },
    download(encoder, { buffer, rowBytes }, { start, size, destination }) {
      const offset = start[1] * rowBytes + start[0] * 4;
      encoder.copyBufferToTexture({ buffer, offset, bytesPerRow: rowBytes }, { texture, origin: destination }, size);
      return async () => {};
    },
  };
}

/**
 * @param {GPUDevice} device
 * @param {Pair} size
 */
export function createTexture(device, size) {
  const { COPY_SRC, COPY_DST, RENDER_ATTACHMENT } = GPUTextureUsage;
  return device.createTexture({ size, format: "rgba8unorm", usage: COPY_SRC | COPY_DST | RENDER_ATTACHMENT });
}

/**
 * @param {GPUDevice} device
 * @param {number} size
 */
export function createBuffer(device, size) {
  const { STORAGE, COPY_SRC, COPY_DST } = GPUBufferUsage;
  return device.createBuffer({ size, usage: STORAGE | COPY_SRC | COPY_DST });
}
