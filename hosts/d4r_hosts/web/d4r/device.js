// Opens a WebGPU device, and says what it can do.

import { D4rError } from "./errors.js";

/** Kernels count bytes in a u32. */
const LARGEST_BUFFER = 2 ** 31;

export async function openDevice() {
  if (!navigator.gpu) {
    const advice = isSecureContext
      ? "This browser has no WebGPU. Try a recent Chrome, Edge, Firefox or Safari."
      : "Browsers offer WebGPU only to secure pages. Open this one through https:// or from localhost.";
    throw new D4rError("no-webgpu", advice);
  }
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  const refusal = "This browser offers no WebGPU device. Turn on its graphics acceleration, or restart it.";
  if (!adapter) throw new D4rError("no-webgpu", refusal);
  const { maxBufferSize, maxStorageBufferBindingSize, maxTextureDimension2D } = adapter.limits;
  const requiredLimits = { maxBufferSize, maxStorageBufferBindingSize, maxTextureDimension2D };
  const device = await adapter.requestDevice({ requiredLimits }).catch(() => {
    throw new D4rError("no-webgpu", refusal);
  });
  const { description, vendor, architecture, isFallbackAdapter: isSoftware } = adapter.info;
  return {
    device,
    name: description || `${vendor} ${architecture}`.trim() || "an unnamed device",
    isSoftware: Boolean(isSoftware),
    limits: {
      buffer: Math.min(maxBufferSize, maxStorageBufferBindingSize, LARGEST_BUFFER),
      grid: device.limits.maxComputeWorkgroupsPerDimension,
      // About a second's work for the slowest of its kind. Systems reset a GPU that is busy for two.
      flops: isSoftware ? 4e9 : 7e10,
    },
  };
}
