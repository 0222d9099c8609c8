/** Okabe and Ito's palette, which colour-blind readers can tell apart. style.css has the values. */

const BY_NAME: Record<string, number> = {
  forward: 1,
  backward: 2,
  optimizer: 3,
  data: 4,
  communication: 7,
  recompute: 6,
  cache: 2,
  activation: 1,
  gradient: 2,
  "optimizer state": 3,
  input: 4,
  temporary: 5,
  parameter: 6,
};

export const PHASES = [
  "forward",
  "recompute",
  "backward",
  "optimizer",
  "data",
  "communication",
  "other",
];

/** The CSS variable for a phase or category, or else for a place in a list. Grey for none. */
export function variable(name: string | null, place?: number): string {
  if (name === null) return "--c0";
  return `--c${place === undefined ? (Object.hasOwn(BY_NAME, name) ? BY_NAME[name] : 0) : (place % 7) + 1}`;
}

export const colour = (name: string | null, place?: number) => `var(${variable(name, place)})`;
