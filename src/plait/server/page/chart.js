// Rates over time. The legend reads out the newest sample, or the one under the pointer.

import { compact, duration, rate } from "./format.js";

const MARGIN = { left: 42, right: 4, top: 10, bottom: 22 };
const SPANS_SECONDS = [60, 120, 240, 600];

/** The least round number whose half is also round, and that is not below `value`. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}

function shape(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

export class Chart {
  #section;
  #svg;
  #samples = [];
  #pointerX = null;

  /** `section` holds an SVG, and a legend entry with `data-series` for each line. */
  constructor(section) {
    this.#section = section;
    this.#svg = section.querySelector("svg");
    const pointAt = (x) => {
      this.#pointerX = x;
      this.#draw();
    };
    this.#svg.addEventListener("pointermove", (event) => pointAt(event.offsetX));
    this.#svg.addEventListener("pointerleave", () => pointAt(null));
    new ResizeObserver(() => this.#draw()).observe(this.#svg);
  }

  /** `samples` come oldest first. */
  show(samples) {
    this.#samples = samples.filter((sample) => sample.age_seconds <= SPANS_SECONDS.at(-1));
    this.#draw();
  }

  #draw() {
    const samples = this.#samples;
    const entries = [...this.#section.querySelectorAll("[data-series]")];
    const names = entries.map((entry) => entry.dataset.series);
    const { width, height } = this.#svg.getBoundingClientRect();
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    const span = SPANS_SECONDS.find((seconds) => seconds >= (samples[0]?.age_seconds ?? 0));
    const most = roundUp(Math.max(10, ...samples.flatMap((one) => names.map((name) => one[name]))));
    const x = (age) => right - (age / span) * (right - MARGIN.left);
    const y = (value) => bottom - (value / most) * (bottom - MARGIN.top);

    const shapes = [];
    for (const value of [0, most / 2, most]) {
      const at = y(value);
      shapes.push(
        shape("line", { x1: MARGIN.left, x2: right, y1: at, y2: at }),
        shape("text", { x: MARGIN.left - 8, y: at + 4, "text-anchor": "end" }, compact(value)),
      );
    }
    for (const [age, anchor] of [[span, "start"], [span / 2, "middle"], [0, "end"]]) {
      const label = age ? `${duration(age)} ago` : "now";
      shapes.push(shape("text", { x: x(age), y: height - 4, "text-anchor": anchor }, label));
    }
    for (const name of samples.length ? names : []) {
      const line = samples.map((one) => `${x(one.age_seconds)},${y(one[name])}`).join(" ");
      const floor = [samples.at(-1), samples[0]].map((one) => `${x(one.age_seconds)},${bottom}`);
      shapes.push(
        shape("polygon", { class: name, points: `${line} ${floor.join(" ")}` }),
        shape("polyline", { class: name, points: line }),
      );
    }

    let chosen = samples.at(-1);
    let when = "";
    if (chosen && this.#pointerX !== null) {
      const distance = (one) => Math.abs(x(one.age_seconds) - this.#pointerX);
      chosen = samples.reduce((best, one) => (distance(one) < distance(best) ? one : best));
      when = `${duration(chosen.age_seconds)} ago`;
    }
    for (const name of chosen ? names : []) {
      const centre = { cx: x(chosen.age_seconds), cy: y(chosen[name]) };
      shapes.push(shape("circle", { class: name, r: 4, ...centre }));
    }
    for (const entry of entries) {
      entry.querySelector("b").textContent = chosen ? rate(chosen[entry.dataset.series]) : "–";
    }
    this.#section.querySelector(".when").textContent = when;
    this.#svg.replaceChildren(...shapes);
  }
}
