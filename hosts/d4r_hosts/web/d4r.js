// Runs a model that `d4r export --format web` wrote, on WebGPU. `d4r.d.ts` describes it.

export { D4rError } from "./d4r/errors.js";
export { load } from "./d4r/model.js";
