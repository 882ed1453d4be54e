// Builds elements. Every string goes in as text, never as markup.

/** @typedef {Node | string} Content */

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

/** @param {string} symbol @param {string} colour @param {string} title */
export function mark(symbol, colour, title) {
  const made = element("span", "mark", symbol);
  made.style.color = colour;
  made.title = title;
  return made;
}

/** @param {string[]} header @param {Content[][]} rows @param {string} ifEmpty */
export function table(header, rows, ifEmpty) {
  if (rows.length === 0) return element("p", "hint", ifEmpty);
  /** @param {string} tag @param {Content[]} cells */
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  return element("table", "", row("th", header), ...rows.map((cells) => row("td", cells)));
}

/** @param {number[]} values The newest is last. @param {(value: number) => string} show */
export function chart(values, show) {
  const top = Math.max(...values, 1);
  const step = 400 / Math.max(values.length - 1, 1);
  const points = values.map((value, i) => `${i * step},${88 - (value / top) * 72}`);
  return shape(
    "svg",
    { viewBox: "0 0 400 90", role: "img" },
    shape("line", { class: "axis", x1: 0, x2: 400, y1: 88, y2: 88 }),
    shape("line", { class: "axis", x1: 0, x2: 400, y1: 16, y2: 16 }),
    shape("text", { x: 0, y: 10 }, show(top)),
    shape("polyline", { class: "curve", points: points.join(" ") }),
  );
}

/**
 * @param {string[]} band Each virtual node's colour, in ring order.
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
  const arcs = [...paths].map(([stroke, d]) => shape("path", { d, stroke, "stroke-width": 14 }));
  const circles = dots.map(({ at, colour, title }, i) => {
    const [cx, cy] = point(at, 76 - 9 * (i % 3));
    const r = dots.length > 128 ? 1.5 : 4;
    return shape("circle", { cx, cy, r, fill: colour }, shape("title", {}, title));
  });
  return shape("svg", { viewBox: "-100 -100 200 200", role: "img" }, ...arcs, ...circles);
}
