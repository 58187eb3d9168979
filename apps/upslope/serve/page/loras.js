// The LoRAs that the server was started with, each with a switch and a strength.

import {$, element} from "./dom.js";
import {model} from "./model.js";

let rows = [];

function rowFor(name) {
  const box = element("input", {type: "checkbox"});
  const slider = element("input", {type: "range", min: 0, max: 2, step: 0.05, ariaLabel: `Slider of ${name}`});
  const number = element("input", {type: "number", step: "any", placeholder: 1, ariaLabel: `Weight of ${name}`});
  const set = (isOn, strength) => {
    box.checked = isOn;
    slider.value = number.value = strength;
  };
  slider.oninput = () => set(true, slider.value);
  number.oninput = () => {
    box.checked = true;
    slider.value = number.value;
  };
  const label = element("label", {className: "inline", title: name}, box, element("span", {}, name));
  return {name, box, number, set, element: element("div", {className: "slider"}, label, slider, number)};
}

export function buildLoras() {
  rows = model.loras.map(rowFor);
  $("#loras").hidden = rows.length === 0;
  $("#loras div").replaceChildren(...rows.map(row => row.element));
}

/** Returns the field `lora`: NAME or NAME:STRENGTH for each that is on. */
export const chosenLoras = () => rows.filter(row => row.box.checked)
  .map(({name, number}) => (Number(number.value || 1) === 1 ? name : `${name}:${number.value}`));

/** Returns the words that name no LoRA of this server. */
export function setLoras(field = []) {
  for (const row of rows) row.set(false, 1);
  const unknown = [];
  for (const word of [field].flat()) {
    const [, name, strength = 1] = model.loras.includes(word) ? [word, word] : word.match(/^(.*?)(?::([^:]*))?$/s);
    const row = rows.find(each => each.name === name);
    if (row) row.set(true, strength);
    else unknown.push(word);
  }
  return unknown;
}
