// Writes a PNG. A canvas could too, but it would lose the colour of pixels that are nearly clear.

import { isOpaque } from "../d4r/pixels.js";

const SIGNATURE = new Uint8Array([0x89, 0x50, 0x4e, 0x47, 0x0d, 0x0a, 0x1a, 0x0a]);
const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, byte) => {
  let crc = byte;
  for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  return crc;
});
const FILTER_UP = 2;
const BAND_BYTES = 1 << 20;

/**
 * @param {string} kind
 * @param {ArrayLike<number>} content
 */
export function chunk(kind, content) {
  const bytes = new Uint8Array(content.length + 12);
  const view = new DataView(bytes.buffer);
  view.setUint32(0, content.length);
  bytes.set(new TextEncoder().encode(kind), 4);
  bytes.set(content, 8);
  let crc = ~0;
  for (let at = 4; at < bytes.length - 4; at++) crc = CRC_TABLE[(crc ^ bytes[at]) & 255] ^ (crc >>> 8);
  view.setInt32(bytes.length - 4, ~crc);
  return bytes;
}

/** @param {ReadableStream<BufferSource>} stream */
export async function deflate(stream) {
  return new Uint8Array(await new Response(stream.pipeThrough(new CompressionStream("deflate"))).arrayBuffer());
}

/**
 * @param {ImageData} picture
 * @param {Uint8Array<ArrayBuffer>[]} colourChunks These say what its numbers mean.
 */
export async function encodePng(picture, colourChunks) {
  const { data, width, height } = picture;
  const channels = isOpaque(picture) ? 3 : 4;
  const rowBytes = 1 + width * channels;
  let y = 0;
  const bands = new ReadableStream({
    async pull(controller) {
      await new Promise((resolve) => setTimeout(resolve)); // The page stays alive meanwhile.
      const band = new Uint8Array(rowBytes * Math.min(height - y, Math.ceil(BAND_BYTES / rowBytes)));
      for (let to = 0; to < band.length; y++) {
        band[to++] = FILTER_UP;
        for (let at = 4 * width * y; at < 4 * width * (y + 1); at += 4) {
          for (let each = at; each < at + channels; each++) band[to++] = data[each] - (y ? data[each - 4 * width] : 0);
        }
      }
      controller.enqueue(band);
      if (y === height) controller.close();
    },
  });
  const header = new DataView(new Uint8Array([0, 0, 0, 0, 0, 0, 0, 0, 8, channels === 4 ? 6 : 2, 0, 0, 0]).buffer);
  header.setUint32(0, width);
  header.setUint32(4, height);
  const chunks = [chunk("IHDR", new Uint8Array(header.buffer)), ...colourChunks, chunk("IDAT", await deflate(bands))];
  return new Blob([SIGNATURE, ...chunks, chunk("IEND", [])], { type: "image/png" });
}
