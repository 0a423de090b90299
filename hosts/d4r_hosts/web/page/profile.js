// Finds a file's colour profile, so that its result can keep both its numbers and their meaning.

import { chunk, deflate } from "./png.js";

const COLOUR_CHUNKS = ["iCCP", "sRGB", "gAMA", "cHRM", "cICP"];
const ICC_SEGMENT = "ICC_PROFILE\0";

/** @type {(bytes: Uint8Array, start: number, length: number) => string} */
const text = (bytes, start, length) => String.fromCharCode(...bytes.subarray(start, start + length));

/**
 * Returns the PNG chunks that hold an RGB PNG's or JPEG's profile. For other files it returns none.
 * @param {Blob} file
 */
export async function colourChunks(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  if (text(bytes, 0, 4) === "\x89PNG") return ofPng(bytes);
  return text(bytes, 0, 2) === "\xff\xd8" ? ofJpeg(bytes) : [];
}

/** @param {Uint8Array<ArrayBuffer>} bytes */
function ofPng(bytes) {
  const view = new DataView(bytes.buffer);
  const isGrey = !(bytes[25] & 2);
  const found = [];
  for (let at = 8; at + 12 <= bytes.length; at += 12 + view.getUint32(at)) {
    const kind = text(bytes, at + 4, 4);
    if (kind === "iCCP" && isGrey) return [];
    if (COLOUR_CHUNKS.includes(kind)) found.push(chunk(kind, bytes.subarray(at + 8, at + 8 + view.getUint32(at))));
  }
  return found;
}

/** @param {Uint8Array<ArrayBuffer>} bytes */
async function ofJpeg(bytes) {
  const view = new DataView(bytes.buffer);
  const parts = [];
  const [START_OF_SCAN, APP2] = [0xda, 0xe2];
  for (let at = 2; at + 4 <= bytes.length && bytes[at + 1] !== START_OF_SCAN; at += 2 + view.getUint16(at + 2)) {
    if (bytes[at + 1] !== APP2 || text(bytes, at + 4, ICC_SEGMENT.length) !== ICC_SEGMENT) continue;
    parts[bytes[at + 16]] = bytes.subarray(at + 18, at + 2 + view.getUint16(at + 2)); // Each has its number.
  }
  const profile = new Blob(parts.filter(Boolean));
  if ((await profile.slice(16, 20).text()) !== "RGB ") return [];
  return [chunk("iCCP", [...new TextEncoder().encode("ICC profile\0\0"), ...(await deflate(profile.stream()))])];
}
