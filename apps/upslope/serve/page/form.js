// The form as a whole: its values, its draft, and ordering jobs from it.

import {ApiError} from "./api.js";
import {$, $$, onKeys, topDialog} from "./dom.js";
import {saveValues, savedValues} from "./draft.js";
import {announceChange, buildFields, fieldValues, form, setFieldValues, updateBadges, whenFilled} from "./fields.js";
import {buildInputs, has, inputFiles, setFiles} from "./inputs.js";
import {buildLoras, chosenLoras, setLoras} from "./loras.js";
import {inputNamed, model, post, schemas, startField} from "./model.js";
import {dismiss} from "./notice.js";
import {impliedSize, updateSize} from "./size.js";
import {labelOf} from "./wording.js";

const usualStrength = 0.6;
const mostAtOnce = 10;
const count = $("#count");
const strengthSlider = $("#strength-row [type=range]");

export const formValues = () => ({...fieldValues(), lora: chosenLoras(), count: count.value});

/** Replaces the form's values. Returns the names of those that this server does not take. */
export function setFormValues({lora, count: howMany = 1, ...fields}) {
  setFieldValues(fields);
  count.value = howMany;
  const unknownLoras = setLoras(lora);
  announceChange();
  return [...Object.keys(fields).filter(name => !(name in schemas)), ...unknownLoras];
}

const firstValues = () => ({prompt: model.example_prompt ?? ""});

export async function buildForm() {
  const values = savedValues() ?? {prompt: form.prompt.value || firstValues().prompt};
  $("#description").textContent = model.description ?? "";
  buildFields();
  buildLoras();
  setFormValues(values);
  await buildInputs();
}

const takesStrength = () => "strength" in schemas && has(startField());
const needsStrength = () => takesStrength() && inputNamed(startField()).needs_strength && !has("mask");

function update() {
  $("#strength-row").hidden = !takesStrength();
  form.strength.placeholder = needsStrength() ? usualStrength : has("mask") ? "auto" : "off";
  strengthSlider.value = form.strength.value || (needsStrength() ? usualStrength : 1);
  // Image-to-image and inpainting have defaults of their own.
  const startsFromInput = takesStrength() && (needsStrength() || has("mask") || form.strength.value);
  for (const name of ["num_inference_steps", "guidance_scale"].filter(name => name in schemas)) {
    form[name].placeholder = startsFromInput ? "auto" : schemas[name].default;
  }
  if (model.makes_video) form.num_frames.placeholder = has("video") ? "auto" : schemas.num_frames.default;
  updateSize();
  updateBadges();
  saveValues(formValues());
}

async function requestFields() {
  await whenFilled();
  // The browser gives no value for text that is not a number.
  const garbled = $$("[type=number]", form).find(control => control.validity.badInput);
  if (garbled) throw new ApiError(`${garbled.ariaLabel ?? labelOf(garbled.name)} is not a number.`, 400, garbled.name);
  const fields = {prompt: "", ...impliedSize(), ...fieldValues(), lora: chosenLoras(), ...inputFiles()};
  if (!takesStrength()) delete fields.strength;
  if (needsStrength()) fields.strength ??= usualStrength;
  if (fields.true_cfg_scale > 1) fields.negative_prompt ??= "";
  return fields;
}

/** Each result is a job of its own, so that it shows as soon as it is made, and can be deleted alone. */
async function order() {
  const fields = await requestFields();
  const isVideo = model.makes_video && Number(fields.num_frames) !== 1;
  for (let index = 0, total = Number(count.value); index < total; ++index) {
    const seed = /^\d+$/.test(fields.seed) ? {seed: BigInt(fields.seed) + BigInt(index)} : {};
    await post(isVideo ? "v1/videos" : "v1/images", {...fields, ...seed});
    form.dispatchEvent(new Event("ordered"));
  }
}

function pointAt(control) {
  control.ariaInvalid = true;
  control.closest("details")?.setAttribute("open", "");
  control.focus({preventScroll: true});
  control.scrollIntoView({block: "center"});
}

form.onsubmit = async event => {
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = true;
  dismiss();
  for (const control of $$("[aria-invalid]", form)) control.ariaInvalid = null;
  try {
    await order();
  } catch (error) {
    if (form.elements[error.field]) pointAt(form.elements[error.field]);
    throw error;
  } finally {
    form.ariaBusy = null;
  }
};
form.oninput = event => {
  event.target.ariaInvalid = null;
  if (event.target === strengthSlider) form.strength.value = strengthSlider.value;
  update();
};
$("#clear").onclick = async () => {
  setFormValues(firstValues());
  await setFiles({});
};
count.append(...Array.from({length: mostAtOnce}, (_, index) => new Option(index + 1)));
onKeys(document, {"Ctrl+Enter": () => !$("main").hidden && !topDialog() && form.requestSubmit()});
