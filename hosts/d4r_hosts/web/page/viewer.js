// Shows a picture beside its result, with a divider, zoom and pan. Lengths are in the canvas's own pixels.

import { element } from "./elements.js";

const CLOSEST = 32;
const ZOOM_STEP = 1.5;

/** @type {(value: number, low: number, high: number) => number} */
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export class Viewer {
  #root = element("viewer");
  #canvas = element("view", HTMLCanvasElement);
  #divider = element("divider");
  /** @type {ImageBitmap | undefined} */
  #before;
  /** @type {ImageBitmap | undefined} */
  #after;
  /** The result's size. */
  #size = { x: 1, y: 1 };
  /** The canvas's pixels for each of the result's, or 0 to fit. */
  #zoom = 0;
  /** This point of the result lies in the middle of the canvas. */
  #centre = { x: 0, y: 0 };
  #split = 0.5;
  /** @type {Map<number, {x: number, y: number}>} */
  #pointers = new Map();

  constructor() {
    const canvas = this.#canvas;
    new ResizeObserver(() => this.#paint()).observe(canvas);
    element("smaller").onclick = () => this.#zoomBy(1 / ZOOM_STEP);
    element("larger").onclick = () => this.#zoomBy(ZOOM_STEP);
    element("actual").onclick = () => this.#zoomBy(1 / this.#scale);
    element("fit").onclick = () => this.#zoomBy(0);
    this.#root.onwheel = (event) => {
      event.preventDefault();
      this.#zoomBy(2 ** -clamp(event.deltaY / (event.deltaMode ? 8 : 300), -1, 1), this.#pointOf(event));
    };
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, this.#pointOf(event));
    };
    canvas.onpointermove = (event) => this.#drag(event);
    canvas.onpointerup = canvas.onpointercancel = (event) => void this.#pointers.delete(event.pointerId);
    const step = () => Math.min(canvas.width, canvas.height) / 8;
    onKeys(canvas, {
      ArrowLeft: () => this.#pan(step(), 0),
      ArrowRight: () => this.#pan(-step(), 0),
      ArrowUp: () => this.#pan(0, step()),
      ArrowDown: () => this.#pan(0, -step()),
      "+": () => this.#zoomBy(ZOOM_STEP),
      "=": () => this.#zoomBy(ZOOM_STEP),
      "-": () => this.#zoomBy(1 / ZOOM_STEP),
      0: () => this.#zoomBy(0),
    });

    const divider = this.#divider;
    divider.onpointerdown = (event) => divider.setPointerCapture(event.pointerId);
    divider.onpointermove = (event) => {
      if (divider.hasPointerCapture(event.pointerId)) this.#divide(0.5 + this.#pointOf(event).x / canvas.width);
    };
    onKeys(divider, {
      ArrowLeft: () => this.#divide(this.#split - 0.05),
      ArrowRight: () => this.#divide(this.#split + 0.05),
      Home: () => this.#divide(0),
      End: () => this.#divide(1),
    });
  }

  /**
   * Shows a new picture, whose result is still to come.
   * @param {ImageBitmap} before
   * @param {number} scale
   */
  show(before, scale) {
    this.#before?.close();
    this.#before = before;
    this.#size = { x: before.width * scale, y: before.height * scale };
    this.#zoom = 0;
    this.#root.hidden = false;
    this.showResult(undefined);
  }

  /** @param {ImageBitmap | undefined} after */
  showResult(after) {
    this.#after?.close();
    this.#after = after;
    this.#root.classList.toggle("waiting", !after);
    this.#paint();
  }

  get #fitting() {
    return Math.min(this.#canvas.width / this.#size.x, this.#canvas.height / this.#size.y, CLOSEST);
  }

  get #scale() {
    return this.#zoom || this.#fitting;
  }

  /** Returns a pointer's place, from the middle of the canvas. @param {MouseEvent} event */
  #pointOf({ clientX, clientY }) {
    const { left, top, width, height } = this.#canvas.getBoundingClientRect();
    return { x: (clientX - left - width / 2) * devicePixelRatio, y: (clientY - top - height / 2) * devicePixelRatio };
  }

  /** One pointer pans, and two also pinch. @param {PointerEvent} event */
  #drag(event) {
    const [from, to] = [this.#pointers.get(event.pointerId), this.#pointOf(event)];
    if (!from) return;
    const other = [...this.#pointers.values()].find((each) => each !== from);
    this.#pointers.set(event.pointerId, to);
    if (!other) return this.#pan(to.x - from.x, to.y - from.y);
    const [was, is] = [from, to].map(({ x, y }) => Math.hypot(x - other.x, y - other.y) || 1);
    this.#zoomBy(is / was, other);
  }

  /** A factor of 0 fits the picture. @param {number} factor */
  #zoomBy(factor, fixed = { x: 0, y: 0 }) {
    const was = this.#scale;
    this.#zoom = factor && clamp(was * factor, Math.min(this.#fitting, 1), CLOSEST);
    const shift = 1 - this.#scale / was;
    this.#pan(fixed.x * shift, fixed.y * shift);
  }

  /**
   * @param {number} x
   * @param {number} y
   */
  #pan(x, y) {
    this.#centre = { x: this.#centre.x - x / this.#scale, y: this.#centre.y - y / this.#scale };
    this.#paint();
  }

  /** @param {number} split */
  #divide(split) {
    this.#split = clamp(split, 0, 1);
    this.#paint();
  }

  #paint() {
    const canvas = this.#canvas;
    const context = canvas.getContext("2d");
    if (!context || !this.#before) return;
    // Setting its size also clears it.
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
    const { width, height } = canvas;
    const [scale, size] = [this.#scale, this.#size];
    for (const [axis, length] of /** @type {const} */ ([
      ["x", width],
      ["y", height],
    ])) {
      const margin = Math.min(length / scale, size[axis]) / 2;
      this.#centre[axis] = clamp(this.#centre[axis], margin, size[axis] - margin);
    }
    const [left, top] = [width / 2 - this.#centre.x * scale, height / 2 - this.#centre.y * scale].map(Math.round);
    const split = this.#after ? Math.round(this.#split * width) : width;
    // From close by, both sides show their own pixels.
    context.imageSmoothingEnabled = scale < 4;
    context.imageSmoothingQuality = "high";
    for (const [picture, start, stop] of /** @type {const} */ ([
      [this.#before, 0, split],
      [this.#after, split, width],
    ])) {
      if (!picture) continue;
      context.save();
      context.beginPath();
      context.rect(start, 0, stop - start, height);
      context.clip();
      context.drawImage(picture, left, top, size.x * scale, size.y * scale);
      context.restore();
    }
    this.#divider.style.left = `${100 * this.#split}%`;
    this.#divider.ariaValueNow = String(Math.round(100 * this.#split));
    element("actual").textContent = `${Math.round(100 * scale)}%`;
  }
}

/**
 * @param {HTMLElement} target
 * @param {Record<string, () => void>} actions
 */
function onKeys(target, actions) {
  target.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  };
}
