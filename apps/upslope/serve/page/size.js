// The aspect presets, which set the width and the height and keep their product.

import {$, $$, button} from "./dom.js";
import {announceChange, form} from "./fields.js";
import {has, sourceSize} from "./inputs.js";
import {model, startField} from "./model.js";

const presets = ["1:1", "4:3", "3:4", "3:2", "2:3", "16:9", "9:16"];

const givenArea = () => form.width.value * form.height.value;
const usualArea = () => model.defaults.width * model.defaults.height;
/** The area that the presets keep, and the size that they last set. Rounding would otherwise make the area drift. */
let anchor = {};

function ratioOf(name) {
  const [width, height] = name === "Match" ? [sourceSize()?.width, sourceSize()?.height] : name.split(":");
  return width / height;
}

function sizeWith(ratio, area) {
  const round = side => Math.max(1, Math.round(side / model.size_multiple)) * model.size_multiple;
  return {width: round(Math.sqrt(area * ratio)), height: round(Math.sqrt(area / ratio))};
}

const isInForm = ({width, height}) => form.width.value === String(width) && form.height.value === String(height);
const area = () => (isInForm(anchor) ? anchor.area : givenArea() || usualArea());
const sizeFor = name => (name === "Auto" ? {width: "", height: ""} : sizeWith(ratioOf(name), area()));

function choose(name) {
  const size = sizeFor(name);
  anchor = name === "Auto" ? {} : {...size, area: area()};
  form.width.value = size.width;
  form.height.value = size.height;
  announceChange();
}

/** Returns the size to send for a form that has none, where the model would otherwise stretch the picture. */
export function impliedSize() {
  const isNeeded = model.ignores_input_shape && has(startField()) && sourceSize() && isInForm(sizeFor("Auto"));
  return isNeeded ? sizeFor("Match") : {};
}

export function updateSize() {
  for (const preset of $$("#shapes button")) {
    preset.hidden = preset.value === "Match" && !sourceSize();
    preset.ariaPressed = isInForm(sizeFor(preset.value));
  }
  for (const side of ["width", "height"]) {
    form[side].placeholder = impliedSize()[side] ?? (sourceSize() ? "auto" : model.defaults[side]);
  }
}

$("#shapes").append(...["Auto", "Match", ...presets].map(name => button({
  value: name,
  title: {Auto: "The model's own size", Match: "The shape of the picture or clip"}[name] ?? "",
  onclick: () => choose(name),
}, name)));
