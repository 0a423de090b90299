// The page: takes a picture, runs the model on it, and saves the result. Names reach the page only as text.

import { D4rError, load } from "../d4r.js";
import { element } from "./elements.js";
import { encodePng } from "./png.js";
import { colourChunks } from "./profile.js";
import { Viewer } from "./viewer.js";

/** @import { Model } from "../d4r.js" */

const viewer = new Viewer();
const progress = element("progress", HTMLProgressElement);
const form = element("values", HTMLFormElement);
const picker = element("file", HTMLInputElement);

/** @type {Promise<Model> | undefined} */
let loading;
/** @type {{name: string, pixels: ImageBitmap, chunks: Uint8Array<ArrayBuffer>[]} | undefined} */
let picture;
/** @type {{name: string, png: () => Promise<Blob>} | undefined} */
let result;
let latest = new AbortController();

/**
 * @param {string} id
 * @param {string} text
 */
function say(id, text) {
  element(id).textContent = text;
  element(id).hidden = !text;
}

/** @param {number} milliseconds */
const duration = (milliseconds) =>
  milliseconds < 1000 ? `${Math.round(milliseconds)} ms` : `${(milliseconds / 1000).toFixed(1)} s`;

/** Loads the model, again if its device was lost. */
function model() {
  loading ??= load("model/model.json").then(introduce, (error) => {
    loading = undefined;
    throw error;
  });
  return loading;
}

/** @param {Model} loaded */
function introduce(loaded) {
  const { name, architecture, scale, licence, device, values } = loaded;
  document.title = `${name} · d4r`;
  say("name", name);
  const facts = [`${architecture} ×${scale}`, licence, "It runs on your device. No picture is uploaded."];
  say("about", facts.filter(Boolean).join(" · "));
  say("device", device.isSoftware ? `On ${device.name}, which is no GPU, so it is slow` : `On ${device.name}`);
  for (const [each, value] of form.elements.length ? [] : Object.entries(values)) {
    const label = form.appendChild(document.createElement("label"));
    label.append(each, Object.assign(document.createElement("input"), { type: "number", step: "any", value }));
    form.hidden = false;
  }
  for (const id of ["open", "pick", "sample"]) element(id).disabled = false;
  return loaded;
}

/**
 * Does one piece of work in place of the last, and shows how it ended.
 * @param {(signal: AbortSignal) => Promise<string>} work It returns what to say.
 */
async function attempt(work) {
  latest.abort();
  latest = new AbortController();
  const own = latest;
  /** @type {(isBusy: boolean, status: string, canRetry?: boolean) => void} */
  const show = (isBusy, status, canRetry = false) => {
    if (own !== latest) return;
    progress.hidden = element("stop").hidden = !isBusy;
    progress.removeAttribute("value");
    element("retry").hidden = !canRetry;
    element("save").disabled = !result;
    say("status", status);
  };
  say("error", "");
  show(true, "Loading…");
  try {
    show(false, await work(own.signal));
  } catch (error) {
    const code = error instanceof D4rError ? error.code : "failed";
    if (code === "device-lost") loading = undefined;
    if (!own.signal.aborted) say("error", error instanceof Error ? error.message : String(error));
    show(false, own.signal.aborted ? "Stopped." : "", code !== "bad-picture" && code !== "too-large");
  }
}

/**
 * Reads a file, and runs the model on it. One that is no picture leaves the last result as it is.
 * @param {File} file
 * @param {AbortSignal} signal
 */
async function open(file, signal) {
  const { scale } = await model();
  const shown = await createImageBitmap(file).catch(() => {
    throw new D4rError(
      "bad-picture",
      `${file.name} is no picture that this browser can read. Try a PNG, JPEG or WebP.`,
    );
  });
  // A profile that the result can carry is left unapplied. Others are converted to sRGB.
  const chunks = await colourChunks(file);
  const colorSpaceConversion = chunks.length ? "none" : "default";
  const pixels = await createImageBitmap(file, { premultiplyAlpha: "none", colorSpaceConversion });
  signal.throwIfAborted();
  picture?.pixels.close();
  picture = { name: file.name, pixels, chunks };
  element("welcome").hidden = true;
  viewer.show(shown, scale);
  return run(signal);
}

/** @param {AbortSignal} signal */
async function run(signal) {
  const loaded = await model();
  if (!picture) return "Ready.";
  const { name, pixels, chunks } = picture;
  result = undefined;
  element("save").disabled = true;
  viewer.showResult(undefined);
  const inputs = form.querySelectorAll("input");
  const values = Object.fromEntries(Object.keys(loaded.values).map((each, at) => [each, inputs[at].valueAsNumber]));
  const spent = { compiling: 0, running: 0 };
  let since = performance.now();
  const after = await loaded.run(pixels, {
    values,
    signal,
    onProgress(stage, share) {
      spent[stage] += performance.now() - since;
      since = performance.now();
      progress.value = share;
      const doing = stage === "compiling" ? "Preparing the model for this device…" : `Working on ${name}…`;
      if (element("status").textContent !== doing) say("status", doing);
    },
  });
  spent.running += performance.now() - since;

  /** @type {Promise<Blob> | undefined} */
  let encoding;
  const png = () => (encoding ??= encodePng(after, chunks));
  // Only a decoder applies a profile.
  const shown = await createImageBitmap(chunks.length ? await png() : after);
  signal.throwIfAborted();
  viewer.showResult(shown);
  result = { name: `${name.replace(/\.[^.]*$/, "")}-${loaded.name}.png`, png };
  const sizes = `${pixels.width}×${pixels.height} to ${after.width}×${after.height}`;
  return `${name}: ${sizes} in ${duration(spent.running)}${spent.compiling ? `, and ${duration(spent.compiling)} to prepare` : ""}.`;
}

async function save() {
  if (!result) return;
  const { name, png } = result;
  const button = Object.assign(element("save"), { textContent: "Saving…", ariaBusy: "true" });
  try {
    const href = URL.createObjectURL(await png());
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch {
    say("error", "The browser ran out of memory for the PNG. Close other tabs, or try a smaller picture.");
  }
  Object.assign(button, { textContent: "Save PNG", ariaBusy: "false" });
}

/** @param {FileList | null | undefined} files */
function take(files) {
  const file = [...(files ?? [])].find((each) => each.type.startsWith("image/")) ?? files?.[0];
  if (file) attempt((signal) => open(file, signal));
  else say("error", "That holds no picture file. Save the picture, or copy the picture itself, and try again.");
}

element("open").onclick = element("pick").onclick = () => picker.click();
element("sample").onclick = () =>
  attempt(async (signal) => open(new File([await (await fetch("page/sample.png")).blob()], "sample.png"), signal));
element("save").onclick = save;
element("stop").onclick = () => {
  say("status", "Stopping…");
  latest.abort();
};
element("retry").onclick = form.onchange = () => attempt(run);
form.onsubmit = (event) => event.preventDefault();
picker.onchange = () => {
  if (picker.files?.length) take(picker.files);
  picker.value = "";
};
addEventListener("paste", ({ target, clipboardData }) => {
  if (clipboardData?.files.length || !(target instanceof HTMLInputElement)) take(clipboardData?.files);
});
for (const kind of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
  addEventListener(kind, (event) => {
    event.preventDefault();
    element("stage").classList.toggle("dropping", kind === "dragover");
    if (kind === "drop") take(event.dataTransfer?.files);
  });
}
attempt(run);
