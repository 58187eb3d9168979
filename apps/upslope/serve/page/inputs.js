// The pictures and clips that a job starts from. Each of the model's inputs has a slot.

import {$, button, element, icon} from "./dom.js";
import {saveFiles, savedFiles} from "./draft.js";
import {announceChange, filling} from "./fields.js";
import {paintMask} from "./mask.js";
import {isClip, mediaOf, release, sizeOf} from "./media.js";
import {inputNamed, model, startField} from "./model.js";
import {labelOf} from "./wording.js";

/** Each field has a list of {blob, media}. `media` is null for a clip that only the server can decode. */
let held = {};
let lastChange = Promise.resolve();

const heldIn = field => held[field] ?? [];
export const has = field => heldIn(field).length > 0;
const inputLabel = field => (field === "input_reference" && model.makes_video ? "First frame" : labelOf(field));
const slotOf = field => $(`.slot[data-field=${field}]`);

/** Returns each field's Blobs. */
export const inputFiles = () =>
  Object.fromEntries(model.inputs.map(({field}) => [field, heldIn(field).map(each => each.blob)]));

/** Returns the size of the picture or clip that shapes the result, if there is one. */
export function sourceSize() {
  const media = [startField(), "input_reference"].flatMap(heldIn)[0]?.media;
  return media && sizeOf(media);
}

/** Changes run one after another, since reading a file takes time. */
const change = filling(work => {
  const done = lastChange.then(async () => {
    const before = Object.values(held).flat();
    held = {...held, ...await work()};
    const after = Object.values(held).flat();
    for (const each of before) if (each.media && !after.includes(each)) release(each.media);
    render();
    await saveFiles(inputFiles());
  });
  lastChange = done.catch(() => {});
  return done;
});

async function read(field, file) {
  // The copy outlives a file that is later moved or overwritten.
  const blob = new Blob([await file.arrayBuffer()], {type: file.type});
  const media = await mediaOf(blob, {alt: inputLabel(field)}).catch(() => null);
  if (inputNamed(field).clip || (media && !isClip(media))) return {blob, media};
  throw new Error(`${file.name ?? "The file"} is not a picture. ${inputLabel(field)} takes a PNG, JPEG or WebP.`);
}

const readAll = (field, files) => Promise.all(files.map(file => read(field, file)));

/** A mask goes with the picture that it was made for. */
function withList(field, list) {
  const losesStart = field === startField() && has(field) && list[0] !== held[field][0];
  return {[field]: list, ...(losesStart && {mask: []})};
}

/** Adds to an input that takes several files, and replaces the file of any other. */
export const addFiles = (field, files) => change(async () => {
  const most = inputNamed(field).max_files;
  const kept = most === 1 ? [] : heldIn(field);
  if (kept.length + files.length > most) throw new Error(`${inputLabel(field)} takes at most ${most}.`);
  return withList(field, [...kept, ...await readAll(field, files)]);
});

async function readEvery(files) {
  const lists = {};
  for (const field of Object.keys(held)) lists[field] = [];
  for (const {field} of model.inputs) lists[field] = await readAll(field, files[field] ?? []);
  return lists;
}

/** Replaces the files of every input. */
export const setFiles = files => change(() => readEvery(files));

/** Returns the input for a file that was not aimed at one: the first of its kind that has room. */
export function fieldFor(file) {
  const suitable = isForClip => model.inputs.filter(input => input.field !== "mask" && input.clip === isForClip);
  const inputs = file.type.startsWith("video/") ? suitable(true) : suitable(false);
  if (inputs.length === 0 && file.type.startsWith("image/")) inputs.push(...suitable(true));  // It may be animated.
  return (inputs.find(input => heldIn(input.field).length < input.max_files) ?? inputs[0])?.field;
}

function thumbnail(field, entry) {
  const remove = () => {
    $("input", slotOf(field)).focus();
    return change(() => withList(field, heldIn(field).filter(each => each !== entry)));
  };
  const ariaLabel = `Remove ${inputLabel(field).toLowerCase()}`;
  return element("figure", {}, entry.media ?? element("span", {className: "quiet"}, "No preview"),
    button({className: "icon", ariaLabel, onclick: remove}, icon("close")));
}

function chooser({field, clip, max_files}) {
  const input = element("input", {
    type: "file",
    name: field,
    className: "unseen",
    ariaLabel: inputLabel(field),
    multiple: max_files > 1,
    accept: `image/png,image/jpeg,image/webp${clip ? ",image/gif,video/*" : ""}`,
    async onchange() {
      const files = [...input.files];
      input.value = "";
      await addFiles(field, files);
    },
  });
  return element("label", {className: "button plain"}, icon("add"), element("span"), input);
}

const paint = () => change(async () => {
  const files = await paintMask(held[startField()][0].blob, heldIn("mask")[0]?.media);
  return files ? {mask: await readAll("mask", files)} : {};
});

function slot(input) {
  const {field, required, max_files} = input;
  const isMask = field === "mask";
  const notes = [required && "required", max_files > 1 && `up to ${max_files}`, isMask && "white is repainted"];
  const made = element("div", {className: "slot"},
    element("p", {}, inputLabel(field), element("small", {className: "quiet"}, notes.filter(Boolean).join(", "))),
    element("div", {className: "thumbnails"}),
    isMask && button({className: "paint", onclick: paint}, icon("edit"), "Paint"),
    chooser(input));
  made.dataset.field = field;
  return made;
}

function render() {
  for (const {field, required} of model.inputs) {
    const shown = slotOf(field);
    $(".thumbnails", shown).replaceChildren(...heldIn(field).map(entry => thumbnail(field, entry)));
    $(".button span", shown).textContent = has(field) || field === "mask" ? "Choose" : "Drop, paste or choose";
    if (field !== "mask") continue;
    shown.hidden = !required && !has(startField()) && !has(field);
    $(".paint", shown).disabled = !heldIn(startField())[0]?.media;
  }
  announceChange();
}

export async function buildInputs() {
  $("#inputs").replaceChildren(...model.inputs.map(slot));
  render();
  await change(async () => readEvery(await savedFiles()));
}
