// Builds elements. Every string goes in as text, never as markup.

import { printable } from "./format.js";

/** @typedef {Node | string} Content */
/** @typedef {{ key: unknown, cells: Content[] }} Row Its key tells it from the others, from poll to poll. */

/** @param {string} tag @param {string} className @param {Content[]} children */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {Content[]} children */
function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.append(...children);
  return made;
}

/** @param {string} symbol @param {string} colour A class. @param {string} title */
export function mark(symbol, colour, title) {
  const made = element("span", `mark ${colour}`, symbol);
  made.title = title;
  return made;
}

/** A user's name for something. It wraps, so that all of it shows. @param {string} text */
export const name = (text) => element("span", "name", printable(text));

/** @param {string} text */
export const hint = (text) => element("p", "hint", text);

/** Lets `patch` follow an element to another place in its list. @param {string} key @param {Element} made */
export function keyed(key, made) {
  made.setAttribute("data-key", key);
  return made;
}

/** @param {string[]} header @param {Row[]} rows @param {string} ifEmpty */
export function table(header, rows, ifEmpty) {
  const head = element("tr", "", ...header.map((title) => element("th", "", title)));
  const body = rows.map(({ key, cells }) => {
    const made = cells.map((cell, i) => {
      const data = element("td", "", cell);
      // A narrow screen has no room for columns, and shows this before each cell instead.
      data.dataset.title = header[i];
      return data;
    });
    return keyed(JSON.stringify(key), element("tr", "", ...made));
  });
  // It stays when it is empty, since a row that is selected stays too.
  const made = element("table", "", element("thead", "", head), element("tbody", "", ...body));
  return element("div", "", made, hint(rows.length === 0 ? ifEmpty : ""));
}

/**
 * The label is outside the drawing, so that it keeps its size when that is scaled.
 * @param {(number | undefined)[]} values The newest is last. An unknown one leaves a gap.
 * @param {(value: number) => string} show
 */
export function chart(values, show) {
  const top = Math.max(...values.map((value) => value ?? 0), 0);
  const step = 400 / Math.max(values.length - 1, 1);
  const moves = values.map((value, i) => {
    if (value === undefined) return "";
    const point = `${i * step},${74 - (value / (top || 1)) * 72}`;
    return values[i - 1] === undefined ? `M${point}h0` : `L${point}`;
  });
  const drawing = shape(
    "svg",
    { viewBox: "0 0 400 76", preserveAspectRatio: "none", role: "img", "aria-label": "The latest values" },
    shape("path", { class: "axis", d: "M0,2H400M0,74H400" }),
    shape("path", { class: "curve", d: moves.join("") }),
  );
  return element("div", "chart", element("div", "hint", top > 0 ? show(top) : "–"), drawing);
}

/**
 * @param {string[]} band Each virtual node's colour, as a class, in ring order.
 * @param {{ at: number, colour: string, title: string }[]} dots `at` is a position in the band.
 */
export function ring(band, dots) {
  /** @param {number} at @param {number} radius */
  const point = (at, radius) => {
    const angle = (2 * Math.PI * at) / band.length;
    return [radius * Math.sin(angle), -radius * Math.cos(angle)];
  };
  /** @type {Map<string, string>} */
  const paths = new Map();
  band.forEach((colour, at) => {
    paths.set(colour, `${paths.get(colour) ?? ""}M${point(at, 92)}L${point(at + 1, 92)}`);
  });
  const arcs = [...paths].map(([colour, d]) => shape("path", { d, class: `band ${colour}` }));
  const circles = dots.map(({ at, colour, title }, i) => {
    const [cx, cy] = point(at, 76 - 9 * (i % 3));
    const r = dots.length > 128 ? 1.5 : 4;
    return shape("circle", { cx, cy, r, class: colour }, shape("title", {}, title));
  });
  return shape("svg", { viewBox: "-100 -100 200 200", role: "img", "aria-label": "The ring" }, ...arcs, ...circles);
}
