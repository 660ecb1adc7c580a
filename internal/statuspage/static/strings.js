import { counted, el, titled } from "./dom.js";

const shownCharacters = 60;
const titleCharacters = 1000;
const decoder = new TextDecoder("utf-8", { ignoreBOM: true }); // which keeps a byte order mark
const escapes = { "\n": "\\n", "\r": "\\r", "\t": "\\t", "\\": "\\\\" };

/** Writes as escapes the characters that cannot be seen, or that would reorder or break the line. */
const visible = (text) => text.replace(/[\\\p{C}\p{Zl}\p{Zp}]/gu, (c) => escapes[c] ?? `\\u{${c.codePointAt(0).toString(16)}}`);

/** Shows the start of a user's string, from its bytes, and more of it on hovering. */
export function stringText(bytes) {
  if (bytes.length === 0) return el("span.quiet", "empty");
  const characters = [...decoder.decode(bytes.subarray(0, 4 * (titleCharacters + 1)))];
  const start = (count) => visible(characters.slice(0, count).join(""));
  const text = titled(start(titleCharacters) + (characters.length > titleCharacters ? "…" : ""), el("bdi.values.string", start(shownCharacters)));
  return el("span", text, characters.length > shownCharacters && el("span.quiet", `… ${counted(bytes.length, "byte")}`));
}
