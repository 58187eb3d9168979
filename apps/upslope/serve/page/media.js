// Pictures and clips as elements. They come from Blobs, since a plain URL could not carry the API key.

import {$$, element} from "./dom.js";

const autoplay = !matchMedia("(prefers-reduced-motion: reduce)").matches;

function loaded(media, eventName) {
  return new Promise((resolve, reject) => {
    media.addEventListener(eventName, () => resolve(media), {once: true});
    media.addEventListener("error", () => reject(new Error("This browser cannot show the file.")), {once: true});
  });
}

/** Returns a loaded <img> or <video>. A stored upload has no type, so both are tried. */
export async function mediaOf(blob, properties = {}) {
  const src = URL.createObjectURL(blob);
  const picture = () => loaded(element("img", {src, alt: "", draggable: false, ...properties}), "load");
  const clip = () => loaded(
    element("video", {src, muted: true, loop: true, playsInline: true, autoplay, ...properties}), "loadeddata");
  return (blob.type.startsWith("video/") ? clip() : picture().catch(clip)).catch(error => {
    URL.revokeObjectURL(src);
    throw error;
  });
}

export const isClip = media => media instanceof HTMLVideoElement;
export const sizeOf = media => (isClip(media)
  ? {width: media.videoWidth, height: media.videoHeight}
  : {width: media.naturalWidth, height: media.naturalHeight});

export function release(media) {
  URL.revokeObjectURL(media.src);
  if (!isClip(media)) return;
  // A browser has only so many decoders.
  media.removeAttribute("src");
  media.load();
}

/** Puts an element, or nothing, in place of what a container shows. */
export function showIn(container, ...media) {
  $$("img, video", container).forEach(release);
  container.replaceChildren(...media);
}

export const pngOf = canvas => new Promise(resolve => canvas.toBlob(resolve));

export async function lastFrameOf(blob) {
  const clip = await mediaOf(blob, {autoplay: false, loop: false});
  clip.currentTime = clip.duration;
  await loaded(clip, "seeked");
  const canvas = element("canvas", sizeOf(clip));
  canvas.getContext("2d").drawImage(clip, 0, 0);
  release(clip);
  return pngOf(canvas);
}
