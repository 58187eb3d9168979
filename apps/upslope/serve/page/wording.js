// How fields, jobs and files are named for people.

const labels = {
  fps: "FPS",
  guidance_scale: "Guidance",
  input_reference: "Picture",
  last_image: "Last frame",
  lora: "LoRA",
  mag_ratios: "MagCache ratios",
  negative_mag_ratios: "Negative MagCache ratios",
  num_frames: "Frames",
  num_inference_steps: "Steps",
  reference_image: "References",
  true_cfg_scale: "True CFG",
  use_fbcache: "First-block cache",
  use_fp8_gemms: "fp8 products",
  use_magcache: "MagCache",
  use_teacache: "TeaCache",
  video: "Clip",
};
const stages = {load: "Loading", encode: "Reading the prompt", decode: "Decoding"};

export const labelOf = name => labels[name] ?? name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const joined = (...parts) => parts.filter(Boolean).join(" · ");

function duration(seconds) {
  const whole = Math.ceil(seconds);
  return whole < 60 ? `${whole} s` : `${Math.floor(whole / 60)} min ${whole % 60} s`;
}

export function progressOf(job) {
  if (job.status === "queued") return job.waits_for ? `Waiting for another server: ${job.waits_for}` : "Waiting";
  const stage = job.steps ? `Step ${Math.min(job.step + 1, job.steps)} of ${job.steps}` : stages[job.stage];
  return joined(stage ?? "Starting", job.seconds_left && `${duration(job.seconds_left)} left`);
}

export function summaryOf({job, seed}) {
  if (job.status === "failed") return `Failed: ${job.error.message}`;
  if (job.status !== "completed") return progressOf(job);
  return joined(job.size.replace("x", "×"), counted(job.settings.num_inference_steps, "step"), `seed ${seed}`);
}

/** Returns a result's settings as a Map from label to text, with the commonest first. */
export function factsOf({job, seed}) {
  const {upslope, digests, prompt, width, height, num_frames, fps, ...settings} = job.settings;
  const facts = {
    size: `${width}×${height}`,
    ...(job.object === "video" && {num_frames, fps}),
    seed,
    num_inference_steps: settings.num_inference_steps,
    lora: job.request.lora ?? settings.lora,
  };
  for (const [name, value] of Object.entries(settings)) facts[name] ??= value;
  // An upload has no name in the record, so its digest tells it from another.
  for (const [name, digest] of Object.entries(digests ?? {})) {
    if (/^,*$/.test(facts[name])) facts[name] = [digest].flat().map(each => `#${each.slice(-6)}`);
  }
  facts.time = `${job.inference_time_s.toFixed(1)} s`;
  const rounded = value => (typeof value === "number" ? Number(value.toFixed(4)) : value);
  const asText = value => [value].flat().map(rounded).join(", ");
  return new Map(Object.entries(facts).map(([name, value]) => [labelOf(name), asText(value)]).filter(fact => fact[1]));
}

/** The prompt's first words and the seed, such as a-red-ball-42.png. Only letters and digits are kept. */
export function fileNameOf({job, seed}, mediaType) {
  const words = job.prompt.toLowerCase().match(/[\p{L}\p{N}][\p{L}\p{M}\p{N}]*/gu) ?? [job.object];
  const start = [...words.slice(0, 8).join("-")].slice(0, 50).join("").replace(/-$/, "");
  return `${start}-${seed}.${mediaType.split("/")[1].replace("jpeg", "jpg")}`;
}
