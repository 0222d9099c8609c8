/** What views/report/data.py puts in the page. Times count from the start of their step. */

type Maybe<T> = T | null;

export interface Report {
  title: string;
  summary: Summary;
  failures: string[];
  steps: Step[];
  opening_step: number;
  job: Maybe<Job>;
  diff: Maybe<Changes>;
  thinned: string[];
  missing: { memory: string; modules: string; kernels: string[] };
}

/** Several ranks. Each list by step follows `steps`. */
export interface Job {
  steps: number[];
  omitted_steps: number;
  ranks: {
    rank: number;
    waiting_by_step_ns: Maybe<number>[];
    compute_by_step_ns: Maybe<number>[];
  }[];
  has_waiting: boolean;
  stragglers: number[];
  verdict: string;
  causes: string[];
  warnings: string[];
}

export interface Summary {
  format: string;
  steps: number;
  ranks: number;
  ops: number;
  step_ns: Maybe<number>;
  devices: Device[];
  kernels_missing: boolean;
  time_on: string;
  time_ns: number;
  phases: Cost[];
  modules: Cost[];
  top_ops: Cost[];
  peaks: Peak[];
  findings: Finding[];
  warnings: string[];
}

export interface Device {
  name: string;
  rank: number;
  busy_ns: number;
  busy_share: Maybe<number>;
  compute_ns: Maybe<number>;
  copy_ns: Maybe<number>;
  communication_ns: Maybe<number>;
  idle_causes_ns: Maybe<Record<string, number>>;
}

export interface Cost {
  name: string;
  label?: string;
  time_ns: number;
  forward_ns: number;
  backward_ns: number;
}

export interface Peak {
  device: string;
  step: number;
  peak_bytes: number;
  baseline_bytes: Maybe<number>;
  peak_op: Maybe<{ op: string }>;
  inferred: string[];
  by_category: { name: Maybe<string>; bytes: number }[];
  largest_holders: Holder[];
}

export interface Finding {
  kind: string;
  title: string;
  module: Maybe<string>;
  line: Maybe<string>;
  saving_ns: Maybe<number>;
  saving_bytes: Maybe<number>;
  cost_ns: Maybe<number>;
  change: string;
}

export interface Step {
  rank: number;
  step: number;
  length_ns: number;
  timeline: Maybe<Lanes>;
  modules: Module[];
  ops: OpRow[];
  graph: Maybe<Flow>;
  allocators: Allocator[];
}

/** Columns with an entry per op, by row and then by start. Texts are positions in `texts`. */
export interface Lanes {
  rows: { lane: string; depth: number; count: number }[];
  texts: string[];
  labels: string[];
  op: number[];
  module: number[];
  phase: number[];
  line: number[];
  input_shapes: number[];
  start_ns: number[];
  duration_ns: number[];
  self_ns: number[];
  critical: number[];
}

export type Module = { name: string; parent: string } & Record<
  `${"all" | "forward" | "backward"}_${"ns" | "bytes"}`,
  Maybe<number>
>;

export interface OpRow {
  op: string;
  label: string;
  module: Maybe<string>;
  phase: Maybe<string>;
  input_shapes: Maybe<string>;
  count: number;
  self_ns: number;
  device_ns: Maybe<number>;
  allocated_bytes: Maybe<number>;
  flops: Maybe<number>;
  flops_per_s: Maybe<number>;
}

export interface Flow {
  nodes: { name: string; time_ns: number }[];
  links: { source: string; target: string; bytes: Maybe<number> }[];
}

export interface Holder {
  bytes: number;
  label: Maybe<string>;
  category: Maybe<string>;
  node: Maybe<string>;
  op: Maybe<string>;
  module: Maybe<string>;
  phase: Maybe<string>;
  line: Maybe<string>;
  shape: Maybe<number[]>;
  alloc_ns: Maybe<number>;
  free_ns: Maybe<number>;
}

interface Levels {
  time_ns: number[];
  held_bytes: number[];
}

export interface Allocator {
  name: string;
  device: string;
  inferred: boolean;
  baseline_known: boolean;
  baseline_inferred: boolean;
  counter: Maybe<string>;
  counter_peak_bytes: Maybe<number>;
  peak_moment: number;
  moments: Levels;
  curve: Levels;
  stacks: Record<"category" | "module", { name: Maybe<string>; held_bytes: number[] }[]>;
  /** Each is held from moment `first` up to, and not at, moment `until`. */
  buffers: (Holder & { first: number; until: number })[];
}

export interface Changes {
  by: string;
  time: Maybe<{ base_ns: number; new_ns: number; noise_ns: Maybe<number>; net_change: number }>;
  peak: Maybe<{ base_bytes: number; new_bytes: number; base_basis: string; new_basis: string }>;
  rows: Change[];
  warnings: string[];
}

export interface Change {
  name: string;
  status: string;
  base_ns: Maybe<number>;
  new_ns: Maybe<number>;
  change_ns: Maybe<number>;
  significant: Maybe<boolean>;
  base_held_bytes: Maybe<number>;
  new_held_bytes: Maybe<number>;
}

export function readReport(): Promise<Report> {
  const packed = atob(document.getElementById("data")?.textContent ?? "");
  const bytes = new Uint8Array(packed.length).map((_, index) => packed.charCodeAt(index));
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")),
  ).json();
}
