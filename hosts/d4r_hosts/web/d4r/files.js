// Fetches a model's files.

import { D4rError } from "./errors.js";

/** @import { Manifest } from "./types.js" */

const VERSION = 1;

/** @param {string} what */
const badModel = (what) =>
  new D4rError("bad-model", `The model could not be loaded: ${what}. Export it again, and copy the whole folder.`);

/**
 * @template {"json" | "text" | "arrayBuffer"} Form
 * @param {URL} address
 * @param {Form} form
 * @returns {Promise<Awaited<ReturnType<Response[Form]>>>}
 */
export async function fetchFile(address, form) {
  const name = address.pathname.split("/").pop();
  // A later export may have replaced the file, so a cached one is checked first.
  const response = await fetch(address, { cache: "no-cache" }).catch(() => {
    throw new D4rError(
      "bad-model",
      `The model could not be loaded: the server did not send ${name}. Check the connection.`,
    );
  });
  if (!response.ok) throw badModel(`${name} gave status ${response.status}`);
  return response[form]().catch(() => {
    throw badModel(`${name} is damaged`);
  });
}

/** @param {URL} address */
export async function fetchModel(address) {
  /** @type {[Manifest, ArrayBuffer]} */
  const [manifest, weights] = await Promise.all([
    fetchFile(address, "json"),
    fetchFile(new URL("weights.bin", address), "arrayBuffer"),
  ]);
  if (manifest?.version !== VERSION) throw badModel("it was not written for this version of d4r.js");
  if (weights.byteLength !== manifest.weightBytes) throw badModel("weights.bin is cut off, or is another model's");
  return { manifest, weights };
}
