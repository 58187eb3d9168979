// Files that are dropped, pasted or opened. On the form a file is an input, and elsewhere it gives its settings.

import {$, $$, topDialog} from "./dom.js";
import {filling, form} from "./fields.js";
import {addFiles, fieldFor} from "./inputs.js";
import {allJobs, fileOf, resultsOf} from "./jobs.js";
import {useSettingsIn} from "./reuse.js";

/** A tile that is dragged carries its result's key under this type. */
export const resultType = "application/x-upslope-result";

const isReady = () => !$("main").hidden && !topDialog();
const hasFiles = ({dataTransfer}) => dataTransfer.types.some(type => type === "Files" || type === resultType);
const slotAt = target => target.closest(".slot");
const isForInput = (target, file) => form.contains(target) && (slotAt(target) || fieldFor(file));

async function addAsInputs(files, slot) {
  if (slot) return addFiles(slot.dataset.field, files);
  for (const file of files) {
    const field = fieldFor(file);
    if (!field) throw new Error(`This model has no input for ${file.name ?? "that file"}.`);
    await addFiles(field, [file]);
  }
}

/** A file with no settings becomes an input after all, if the model has one for it. */
async function restoreOrAdd(files) {
  try {
    await useSettingsIn(files[0]);
  } catch (error) {
    if (error.field !== "file" || !fieldFor(files[0])) throw error;
    await addAsInputs(files);
  }
}

function highlight(target) {
  for (const zone of $$(".dropping")) zone.classList.remove("dropping");
  if (target) (target.closest(".slot, #order") ?? $("#results")).classList.add("dropping");
}

document.ondragover = event => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  if (isReady()) highlight(event.target);
};
document.ondragleave = document.ondragend = () => highlight(null);

document.ondrop = filling(async event => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  highlight(null);
  const {target, dataTransfer} = event;
  const key = dataTransfer.getData(resultType);
  // A tile that is let go among the others was dragged by accident.
  if (!isReady() || (key && !form.contains(target))) return;
  const dragged = allJobs().flatMap(resultsOf).find(result => result.key === key);
  const files = dragged ? [await fileOf(dragged)] : [...dataTransfer.files];
  if (files.length > 0) await (isForInput(target, files[0]) ? addAsInputs(files, slotAt(target)) : restoreOrAdd(files));
});

document.onpaste = filling(async event => {
  const files = [...event.clipboardData.files];
  if (files.length === 0 || !isReady()) return;
  // Text that is copied from an office program comes with a picture of itself.
  if (event.clipboardData.types.includes("text/rtf")) return;
  event.preventDefault();
  await addAsInputs(files, slotAt(document.activeElement) ?? $(".slot:hover"));
});

$("#open-result").onchange = filling(async ({target}) => {
  const [file] = target.files;
  target.value = "";
  if (file) await useSettingsIn(file);
});
