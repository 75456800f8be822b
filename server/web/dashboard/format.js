// Numbers, times and bytes for people. The server sends 64-bit numbers as strings.

const exactly = new Intl.NumberFormat("en-US");
const roughly = new Intl.NumberFormat("en-US", {
  notation: "compact",
  maximumSignificantDigits: 3,
});
const threeDigits = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });

export const count = (number) => exactly.format(Number(number));
export const compact = (number) => roughly.format(Math.round(Number(number) * 100) / 100);
export const plural = (number, noun) =>
  `${count(number)} ${noun}${Number(number) === 1 ? "" : "s"}`;

export function bytes(number) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let size = Number(number);
  while (size >= 1000 && units.length > 1) {
    size /= 1024;
    units.shift();
  }
  return `${threeDigits.format(size)} ${units[0]}`;
}

// Also takes protobuf's "1.5s".
export function duration(value) {
  const seconds = Math.max(0, Number.parseFloat(value));
  if (seconds < 0.0009995) return `${threeDigits.format(seconds * 1e6)} µs`;
  if (seconds < 0.9995) return `${threeDigits.format(seconds * 1e3)} ms`;
  return seconds < 59.95 ? `${threeDigits.format(seconds)} s` : span(seconds);
}

// To the second at most, and in two units at most.
export function span(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  for (const [size, unit, partSize, partUnit] of [
    [86400, "d", 3600, "h"],
    [3600, "h", 60, "min"],
    [60, "min", 1, "s"],
  ]) {
    if (whole < size) continue;
    const parts = Math.floor((whole % size) / partSize);
    return `${Math.floor(whole / size)} ${unit}${parts > 0 ? ` ${parts} ${partUnit}` : ""}`;
  }
  return `${whole} s`;
}

// "FAILURE_REASON_TIMED_OUT" is "timed out".
export const words = (name) => name.split("_").slice(2).join(" ").toLowerCase();

// Leaves what a terminal would show: no colour codes, and only the last state of a progress bar.
export function plain(text) {
  // biome-ignore lint/suspicious/noControlCharactersInRegex: they are what it looks for.
  const lines = text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "").split("\n");
  return lines.map((line) => line.split("\r").findLast((part) => part !== "") ?? "").join("\n");
}

export const lastLine = (text) => plain(text).trimEnd().split("\n").at(-1);

export const shellWord = (word) =>
  /^[\w@%+=:,./{}#-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
