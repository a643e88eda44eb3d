// Numbers and times, for a person.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const digits = (value) => String(Number(value.toPrecision(3)));

export const number = (value) => WHOLE.format(value);
export const short = (value) => SHORT.format(value);
export const words = (word) => word.replaceAll("_", " ");
export const share = (part, whole) => `${whole > 0 ? Math.min(100, (100 * part) / whole).toFixed(2) : 0}%`;
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(us) {
  if (us == null) return "–";
  if (us < 999.5) return `${Math.round(us)} µs`;
  if (us < 999.5e3) return `${digits(us / 1e3)} ms`;
  if (us < 120e6) return `${digits(us / 1e6)} s`;
  if (us < 7200e6) return `${digits(us / 60e6)} min`;
  return us < 172800e6 ? `${digits(us / 3600e6)} h` : `${digits(us / 86400e6)} days`;
}

export function size(bytes) {
  if (bytes == null) return "–";
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

export function ago(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  if (seconds < 60) return `${Math.max(0, Math.floor(seconds))} s ago`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ago`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h ago` : `${Math.floor(seconds / 86400)} days ago`;
}

// A job's times are in whole seconds.
export function elapsed({ submitted, ended }) {
  const seconds = Math.floor(((ended ? Date.parse(ended) : Date.now()) - Date.parse(submitted)) / 1000);
  return seconds < 1 ? "< 1 s" : duration(seconds * 1e6);
}

export function cpuTime(seconds) {
  if (seconds < 120) return `${number(Number(seconds.toPrecision(3)))} s`;
  return seconds < 7200 ? `${digits(seconds / 60)} min` : `${number(Number((seconds / 3600).toFixed(1)))} h`;
}

export const inputText = (input) => (typeof input === "object" && input !== null ? JSON.stringify(input) : input);
