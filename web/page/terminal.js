// Output as a terminal would show it. Colors, carriage returns and moves of the cursor take effect, and all other codes
// are dropped. What comes out is text, and classes from the fixed set below.

import { h } from "./dom.js";

const CONTROLS = String.raw`\0-\x08\n-\x1f\x7f-\x9f`;
const TOKENS = new RegExp(
  [
    String.raw`\x1b\[(?<numbers>[0-?]*)[ -/]*(?<command>[@-~]|$)`,
    String.raw`\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?`,
    String.raw`\x1b[ -/]*[0-~]?`,
    `(?<control>[${CONTROLS}])`,
    `(?<text>[^${CONTROLS}]+)`,
  ].join("|"),
  "g",
);
// A bit each for red, green and blue. Black and white would vanish in one of the themes, so they are the usual color.
const COLORS = ["", "red", "green", "yellow", "blue", "magenta", "cyan", ""];
const SWITCHES = {
  1: { weight: "bold" },
  2: { weight: "dim" },
  3: { slant: "italic" },
  4: { line: "underline" },
  22: { weight: "" },
  23: { slant: "" },
  24: { line: "" },
  39: { color: "" },
};
// How far beyond a line's end the cursor can be. Without a limit, a few bytes could make a huge page.
const WIDTH = 200;

function nearestColor(channels) {
  const [low, high] = [Math.min(...channels), Math.max(...channels)];
  const bits = channels.map((it, at) => (it > (low + high) / 2 ? 1 << at : 0));
  return high - low > high / 4 ? COLORS[bits.reduce((sum, bit) => sum + bit)] : "";
}

// It takes its numbers off the list.
function extendedColor(numbers) {
  if (numbers.shift() === 2) return nearestColor(numbers.splice(0, 3));
  const index = numbers.shift();
  if (index < 16) return COLORS[index % 8];
  return index < 232 ? nearestColor([36, 6, 1].map((unit) => Math.floor((index - 16) / unit) % 6)) : "";
}

function restyled(old, numbers) {
  let style = { ...old };
  while (numbers.length) {
    const number = numbers.shift();
    if (number === 0) style = {};
    else if (number === 38) style.color = extendedColor(numbers);
    else if (number === 48 || number === 58) extendedColor(numbers);
    else if ((number >= 30 && number <= 37) || (number >= 90 && number <= 97)) style.color = COLORS[number % 10];
    else Object.assign(style, SWITCHES[number]);
  }
  return style;
}

// Each line is a list of [character, classes].
function screen(output) {
  const lines = [[]];
  let [row, column, style, classes] = [0, 0, {}, ""];
  for (const { groups } of output.matchAll(TOKENS)) {
    const { text, control, command } = groups;
    const line = lines[row];
    const numbers = (groups.numbers ?? "").replace("::", ":").split(/[;:]/).map(Number);
    const count = numbers[0] || 1;
    if (text) {
      column = Math.min(column, Math.max(line.length, WIDTH));
      while (line.length < column) line.push([" ", ""]);
      for (const character of text) line[column++] = [character, classes];
    } else if (control === "\n") {
      lines[++row] ??= [];
      column = 0;
    } else if (command === "m") {
      style = restyled(style, numbers);
      classes = Object.values(style).filter(Boolean).join(" ");
    } else if (control === "\r") column = 0;
    else if (control === "\b" || command === "D") column = Math.max(0, column - count);
    else if (command === "C") column += count;
    else if (command === "G") column = count - 1;
    else if (command === "A") row = Math.max(0, row - count);
    else if (command === "B") row = Math.min(lines.length - 1, row + count);
    else if (command === "K") line.length = numbers[0] ? 0 : Math.min(line.length, column);
  }
  if (lines.at(-1).length === 0) lines.pop();
  return lines;
}

export function rendered(output) {
  const runs = [["", ""]];
  for (const line of screen(output)) {
    for (const [character, classes] of line) {
      if (runs.at(-1)[1] === classes) runs.at(-1)[0] += character;
      else runs.push([character, classes]);
    }
    runs.at(-1)[0] += "\n";
  }
  return runs.map(([text, classes]) => (classes ? h("span", { class: classes }, text) : text));
}

export const lastLine = (output) =>
  screen(output)
    .map((line) => line.map(([character]) => character).join("").trimEnd())
    .findLast(Boolean) ?? "";
