// Figures and names as text.

export const UNKNOWN = "unknown";

/** @param {number} value */
export const count = (value) => Math.round(value).toLocaleString("en");

/** "1 key", "3 keys". @param {number} value @param {string} noun */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} bytes */
export function size(bytes) {
  const unit = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${(bytes / 1024 ** unit).toFixed(unit ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][unit]}`;
}

/** @param {number} us */
export function duration(us) {
  if (us < 1e3) return `${count(us)} µs`;
  if (us < 1e6) return `${+(us / 1e3).toFixed(1)} ms`;
  if (us < 120e6) return `${count(us / 1e6)} s`;
  return us < 7200e6 ? `${count(us / 60e6)} min` : `${count(us / 3600e6)} h`;
}

/** @param {number | undefined} value @param {(value: number) => string} show */
export const orUnknown = (value, show) => (value === undefined ? UNKNOWN : show(value));

/** A sum to which some parts may be missing.
 * @param {number} sum @param {boolean} isWhole @param {(value: number) => string} show */
export function atLeast(sum, isWhole, show) {
  if (isWhole) return show(sum);
  return sum > 0 ? `≥ ${show(sum)}` : UNKNOWN;
}

/** A user's name for something, with what would be invisible or reorder the line as escapes.
 * @param {string} text */
export function printable(text) {
  return text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, (character) => {
    const escaped = JSON.stringify(character).slice(1, -1);
    return escaped === character ? `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}` : escaped;
  });
}
