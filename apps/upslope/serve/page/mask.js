// The mask editor. The canvas is drawn from a list of edits, so undo only drops the last one.

import {$, clamp, element, isPressed, onKeys} from "./dom.js";
import {mediaOf, pngOf, showIn, sizeOf} from "./media.js";

const longestSide = 2048;
const tint = "#ff3d71";

const dialog = $("#mask-editor");
const sheet = $(".sheet", dialog);
const canvas = $("canvas", dialog);
const context = canvas.getContext("2d");
const brushSize = $("[type=range]", dialog);
const control = name => $(`[name=${name}]`, dialog);

/** Each edit is a function that draws. `base` is the mask that the editor opened with. */
let edits = [];
let base;
/** The brush's place, as shares of the width and the height, and the points of the stroke that it is making. */
let place = {x: 0.5, y: 0.5};
let stroke = null;

function redraw() {
  context.reset();
  if (base) context.putImageData(base, 0, 0);
  Object.assign(context, {fillStyle: tint, strokeStyle: tint, lineCap: "round", lineJoin: "round"});
  for (const edit of edits) edit();
  control("undo").disabled = edits.length === 0;
}

function addEdit(edit) {
  edits.push(edit);
  redraw();
}

function undo() {
  stroke = null;
  edits.pop();
  redraw();
}

const fillWith = operation => () => {
  context.globalCompositeOperation = operation;
  context.fillRect(0, 0, canvas.width, canvas.height);
};

const brushWidth = () => brushSize.value / 100 * Math.min(canvas.width, canvas.height);

function beginStroke() {
  const points = stroke = [place];
  const style = {
    lineWidth: brushWidth(),
    globalCompositeOperation: isPressed(control("erase")) ? "destination-out" : "source-over",
  };
  addEdit(() => {
    Object.assign(context, style);
    context.beginPath();
    // A browser skips a line of no length, so a dot starts a little to the side.
    context.moveTo(points[0].x * canvas.width + 0.01, points[0].y * canvas.height);
    for (const {x, y} of points) context.lineTo(x * canvas.width, y * canvas.height);
    context.stroke();
  });
}

function showBrush() {
  const shares = {"--x": place.x, "--y": place.y, "--brush": brushWidth() / canvas.width};
  for (const [name, share] of Object.entries(shares)) sheet.style.setProperty(name, `${100 * share}%`);
}

function moveTo(x, y) {
  place = {x, y};
  showBrush();
  if (!stroke) return;
  stroke.push(place);
  edits.at(-1)();
}

function follow(event) {
  const box = canvas.getBoundingClientRect();
  if (event.isPrimary) moveTo((event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height);
}

const nudge = (right, down) => event => {
  if (!event.shiftKey) stroke = null;
  else if (!stroke) beginStroke();
  moveTo(clamp(place.x + right / 50, 0, 1), clamp(place.y + down / 50, 0, 1));
};

const resize = steps => () => {
  brushSize.stepUp(steps);
  showBrush();
};

/** Returns a mask's white as tinted pixels, and the rest as clear ones. */
function tinted(mask) {
  context.drawImage(mask, 0, 0, canvas.width, canvas.height);
  const image = context.getImageData(0, 0, canvas.width, canvas.height);
  const {data} = image;
  for (let i = 0; i < data.length; i += 4) data[i + 3] = data[i] + data[i + 1] + data[i + 2] >= 3 * 128 ? 255 : 0;
  context.putImageData(image, 0, 0);
  context.fillStyle = tint;
  fillWith("source-in")();
  return context.getImageData(0, 0, canvas.width, canvas.height);
}

/** Returns a list with the painting as a PNG of white on black. It is empty if nothing is painted. */
async function painted() {
  const image = context.getImageData(0, 0, canvas.width, canvas.height);
  const {data} = image;
  let hasWhite = false;
  for (let i = 0; i < data.length; i += 4) {
    const isWhite = data[i + 3] >= 128;
    hasWhite ||= isWhite;
    data[i] = data[i + 1] = data[i + 2] = isWhite ? 255 : 0;
    data[i + 3] = 255;
  }
  const opaque = element("canvas", {width: canvas.width, height: canvas.height});
  opaque.getContext("2d").putImageData(image, 0, 0);
  return hasWhite ? [await pngOf(opaque)] : [];
}

/** Opens the editor over a picture or a clip. Returns what painted() does, or null if the user cancels. */
export async function paintMask(source, mask) {
  const backdrop = await mediaOf(source);
  const {width, height} = sizeOf(backdrop);
  const scale = Math.min(1, longestSide / Math.max(width, height));
  Object.assign(canvas, {width: Math.round(width * scale), height: Math.round(height * scale)});
  sheet.style.setProperty("--shape", width / height);
  showIn($(".backdrop", dialog), backdrop);
  base = mask && tinted(mask);
  edits = [];
  stroke = null;
  control("erase").ariaPressed = false;
  redraw();
  moveTo(0.5, 0.5);

  dialog.returnValue = "";
  dialog.showModal();
  await new Promise(resolve => dialog.addEventListener("close", resolve, {once: true}));
  showIn($(".backdrop", dialog));
  return dialog.returnValue === "done" ? painted() : null;
}

canvas.onpointerdown = event => {
  if (!event.isPrimary || event.button !== 0) return;
  canvas.setPointerCapture(event.pointerId);
  stroke = null;
  follow(event);
  beginStroke();
};
canvas.onpointermove = follow;
canvas.onlostpointercapture = canvas.onblur = () => { stroke = null; };
canvas.onkeyup = event => { if (event.key === "Shift") stroke = null; };
brushSize.oninput = showBrush;
control("erase").onclick = () => { control("erase").ariaPressed = !isPressed(control("erase")); };
control("undo").onclick = undo;
control("invert").onclick = () => addEdit(fillWith("xor"));
control("clear").onclick = () => addEdit(fillWith("destination-out"));
control("done").onclick = () => dialog.close("done");
onKeys(canvas, {ArrowLeft: nudge(-1, 0), ArrowRight: nudge(1, 0), ArrowUp: nudge(0, -1), ArrowDown: nudge(0, 1)});
onKeys(dialog, {"Ctrl+z": undo, "e": () => control("erase").click(), "[": resize(-2), "]": resize(2)});
