// Two results, over each other with a divider or side by side, and the settings in which they differ.

import {$, $$, isPressed, tableRow} from "./dom.js";
import {fileOf} from "./jobs.js";
import {isClip, mediaOf, showIn} from "./media.js";
import {dismiss, inform} from "./notice.js";
import {factsOf} from "./wording.js";

const dialog = $("#comparison");
const stage = $(".stage", dialog);
const sides = $$(".side", dialog);
const divider = $("[type=range]", dialog);
const beside = $("[name=beside]", dialog);

let picked = null;

export const isPicked = result => result.key === picked?.key;

/** The first result waits, and the second opens the comparison. */
export async function pick(result) {
  const first = picked;
  picked = first ? null : result;
  for (const toggle of $$("button.compare")) toggle.ariaPressed = toggle.value === picked?.key;
  dismiss();
  if (!first) inform("Now press Compare on another result.");
  else if (first.key !== result.key) await compare([first, result]);
}

function differences(results) {
  const facts = results.map(result => new Map([["Prompt", result.job.prompt], ...factsOf(result)]));
  const labels = new Set(facts.flatMap(each => [...each.keys()]));
  return [...labels].map(label => [label, ...facts.map(each => each.get(label) ?? "–")])
    .filter(([, left, right]) => left !== right);
}

function playTogether(clips) {
  const restart = () => {
    for (const clip of clips) {
      clip.currentTime = 0;
      clip.play().catch(() => {});  // Closing the dialog interrupts it.
    }
  };
  for (const clip of clips) clip.onended = () => { if (clips.every(each => each.ended)) restart(); };
  restart();
}

async function compare(results) {
  const media = await Promise.all(results.map(async result =>
    mediaOf(await fileOf(result), {alt: result.job.prompt, loop: false, autoplay: false})));
  sides.forEach((side, index) => showIn(side, media[index]));
  const rows = differences(results);
  $("caption", dialog).textContent = rows.length > 0 ? "What differs" : "The settings are the same";
  $("tbody", dialog).replaceChildren(...rows.map(row => tableRow(...row)));
  setBeside(results[0].job.size !== results[1].job.size);
  moveDivider(50);
  dialog.showModal();
  playTogether(media.filter(isClip));
}

function setBeside(isBeside) {
  beside.ariaPressed = divider.hidden = isBeside;
  stage.classList.toggle("beside", isBeside);
}

function moveDivider(percent) {
  divider.value = percent;
  stage.style.setProperty("--divider", `${divider.value}%`);
}

beside.onclick = () => setBeside(!isPressed(beside));
divider.oninput = () => moveDivider(divider.value);
stage.onpointerdown = stage.onpointermove = event => {
  const box = stage.getBoundingClientRect();
  if (event.buttons === 1) moveDivider(100 * (event.clientX - box.left) / box.width);
};
dialog.onclose = () => { if (!dialog.open) sides.forEach(side => showIn(side)); };
