// Ways to fill the form from a result.

import {form} from "./fields.js";
import {formValues, setFormValues} from "./form.js";
import {setFiles} from "./inputs.js";
import {allJobs, fileOf, resultsOf, uploadsOf} from "./jobs.js";
import {lastFrameOf} from "./media.js";
import {inputNamed, model, post, startField} from "./model.js";
import {complain, inform} from "./notice.js";
import {labelOf} from "./wording.js";

function goToPrompt() {
  form.prompt.focus({preventScroll: true});
  form.prompt.scrollIntoView({block: "center"});
}

/** `missing` names the fields that are known to be lost. The count and the file's format are not restored. */
async function restore({n, output_format, output_compression, ...request}, settings, files, missing) {
  // The server derives these from the other fields.
  if (Number(request.max_area) === request.width * request.height) delete request.max_area;
  if (!model.makes_video && request.num_frames === "1") {
    delete request.num_frames;
    delete request.fps;
  }
  // An empty negative prompt turns true CFG on, but the form cannot tell it from none.
  if (request.negative_prompt === "") {
    delete request.negative_prompt;
    if (settings.true_cfg_scale > 1) request.true_cfg_scale = settings.true_cfg_scale;
  }
  const unused = setFormValues(request).filter(name => String(request[name]) !== String(model.defaults[name] ?? ""));
  await setFiles(files);
  goToPrompt();

  const lost = [...missing.map(labelOf), ...unused];
  const caveats = [
    settings.model !== model.id && `It was made with ${settings.model}.`,
    lost.length > 0 && `These could not be restored: ${lost.join(", ")}.`,
  ].filter(Boolean);
  (caveats.length > 0 ? complain : inform)(["The settings are in the form.", ...caveats].join(" "));
}

/** This restores the request and not the record, whose shift and shortcuts were derived from the size. */
export async function useSettings({job, seed}) {
  const files = {};
  for (const {field} of model.inputs) files[field] = await uploadsOf(job, field);
  const missing = Object.keys(job.uploads).filter(field => !inputNamed(field));
  await restore({...job.request, seed}, {...job.settings, model: job.model}, files, missing);
}

/** A result that is still stored also brings back its uploads and its LoRAs. */
export async function useSettingsIn(file) {
  const {settings, request, missing} = await post("v1/settings", {file});
  const isSame = ({job, seed}) => seed === request.seed && Object.keys({...settings, ...job.settings}).every(name =>
    name === "seed" || name === "preset" || JSON.stringify(settings[name]) === JSON.stringify(job.settings[name]));
  const stored = allJobs().flatMap(resultsOf).find(isSame);
  await (stored ? useSettings(stored) : restore(request, settings, {}, missing));
}

/** Makes a file the form's only input. The form keeps its other settings. */
async function startFrom({job}, field, file, values) {
  const {width = "", height = ""} = job.model === model.id ? job.settings : {};
  setFormValues({...formValues(), prompt: form.prompt.value || job.prompt, width, height, ...values});
  await setFiles({[field]: [file]});
  goToPrompt();
}

export const canEdit = ({job}) => (job.object === "video") === model.makes_video && Boolean(inputNamed(startField()));
export const canAnimate = () => model.makes_video && Boolean(inputNamed("input_reference"));

export async function edit(result) {
  const pace = model.makes_video ? {num_frames: "", fps: result.job.settings.fps} : {};
  await startFrom(result, startField(), await fileOf(result), pace);
}

/** A clip is continued from its last frame. */
export async function animate(result) {
  const file = await fileOf(result);
  const frame = result.job.object === "video" ? await lastFrameOf(file) : file;
  await startFrom(result, "input_reference", frame, Number(form.num_frames.value) === 1 ? {num_frames: ""} : {});
}
