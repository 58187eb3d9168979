// One result at full size, with its settings.

import {actionButtons, enableActionKeys} from "./actions.js";
import {$, clamp, isPressed, onKeys, tableRow} from "./dom.js";
import {fileOf} from "./jobs.js";
import {isClip, mediaOf, release, showIn} from "./media.js";
import {factsOf} from "./wording.js";

const leastSwipe = 60;

const dialog = $("#viewer");
const stage = $(".stage", dialog);
const control = name => $(`[name=${name}]`, dialog);

/** The results that the arrows step through, and the one that is shown. */
let results = [];
let shown = null;

const place = () => results.findIndex(result => result.key === shown.key);
const showPlace = () => { $(".place", dialog).textContent = `${place() + 1} of ${results.length}`; };

export async function view(result) {
  shown = result;
  const {job} = result;
  $(".prompt", dialog).textContent = job.prompt;
  $(".warnings", dialog).textContent = job.warnings.join("\n");
  $("tbody", dialog).replaceChildren(...[...factsOf(result)].map(fact => tableRow(...fact)));
  $(".actions", dialog).replaceChildren(...actionButtons(result, {showsLabels: true}));
  showPlace();
  if (!dialog.open) dialog.showModal();
  keepFocus();
  const media = await mediaOf(await fileOf(result), {alt: job.prompt, controls: true});
  if (shown !== result) return release(media);
  showIn(stage, media);
  keepFocus();
}

/** The keys stop working if the focused element is replaced. */
const keepFocus = () => { if (!dialog.contains(document.activeElement)) $(".close", dialog).focus(); };

/** If the shown result is gone, the next one takes its place. */
export function setViewable(latest) {
  const before = shown && place();
  results = latest;
  if (!shown) return;
  if (place() >= 0) showPlace();
  else if (results.length > 0) view(results[clamp(before, 0, results.length - 1)]);
  else dialog.close();
}

function goTo(index) {
  if (results[index] && index !== place()) view(results[index]);
}

const step = by => () => goTo(place() + by);

function toggleZoom() {
  control("zoom").ariaPressed = stage.classList.toggle("zoomed");
  stage.scrollTo((stage.scrollWidth - stage.clientWidth) / 2, (stage.scrollHeight - stage.clientHeight) / 2);
}

stage.ontouchstart = ({touches}) => {
  const start = touches[0].clientX;
  const canSwipe = touches.length === 1 && !isPressed(control("zoom"));
  stage.ontouchend = ({changedTouches}) => {
    const distance = start - changedTouches[0].clientX;
    if (canSwipe && Math.abs(distance) > leastSwipe) goTo(place() + Math.sign(distance));
  };
};
stage.onclick = ({target}) => { if (target !== stage && !isClip(target)) toggleZoom(); };
control("previous").onclick = step(-1);
control("next").onclick = step(1);
control("zoom").onclick = toggleZoom;
dialog.onclose = () => {
  if (dialog.open) return;  // The event comes late, and the viewer has been opened again.
  shown = null;
  showIn(stage);
};
enableActionKeys(dialog);
onKeys(dialog, {
  ArrowLeft: step(-1),
  ArrowRight: step(1),
  Home: () => goTo(0),
  End: () => goTo(results.length - 1),
  z: toggleZoom,
});
