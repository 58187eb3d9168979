// The grid of results, and the search through them.

import {$, $$, isTyping, onKeys, topDialog} from "./dom.js";
import {allJobs, jobEvents, resultsOf} from "./jobs.js";
import {Tile} from "./tile.js";
import {setViewable} from "./viewer.js";
import {counted} from "./wording.js";

const gallery = $("#gallery");
const search = $("#search");
/** The keys are the results'. */
const tiles = new Map();

const nearness = new IntersectionObserver(entries => {
  for (const {target, isIntersecting} of entries) tiles.get(target.dataset.key)?.setNear(isIntersecting);
}, {rootMargin: "300px"});

function tileFor(result) {
  if (!tiles.has(result.key)) {
    const tile = new Tile(result);
    tile.element.dataset.key = result.key;
    nearness.observe(tile.element);
    tiles.set(result.key, tile);
  }
  return tiles.get(result.key);
}

function removeTile(key) {
  const tile = tiles.get(key);
  const neighbour = tile.element.nextElementSibling ?? tile.element.previousElementSibling;
  if (neighbour && tile.element.contains(document.activeElement)) $(".frame", neighbour).focus();
  nearness.unobserve(tile.element);
  tile.setNear(false);
  tile.element.remove();
  tiles.delete(key);
}

function matches({job, seed}, words) {
  if (words.length === 0) return true;
  const {negative_prompt, sampler, preset} = job.settings;
  const text = [job.prompt, negative_prompt, seed, job.size, sampler, preset, job.request.lora, job.model, job.status]
    .join(" ").toLowerCase();
  return words.every(word => text.includes(word));
}

function render() {
  const results = allJobs().flatMap(resultsOf);
  const keys = new Set(results.map(result => result.key));
  for (const key of tiles.keys()) if (!keys.has(key)) removeTile(key);

  const words = search.value.toLowerCase().match(/\S+/g) ?? [];
  const found = new Set(results.filter(result => matches(result, words)));
  let next = gallery.firstElementChild;
  for (const result of results) {
    const tile = tileFor(result);
    // A tile that is in its place is left there, since moving it would lose its focus.
    if (tile.element === next) next = next.nextElementSibling;
    else gallery.insertBefore(tile.element, next);
    tile.element.hidden = !found.has(result);
    tile.update(result);
  }

  const total = `${words.length > 0 ? `${found.size} of ` : ""}${counted(results.length, "result")}`;
  if ($("#total").textContent !== total) $("#total").textContent = total;  // A screen reader reads out each change.
  $("#empty").hidden = found.size > 0;
  $("#empty").textContent = results.length > 0
    ? "No result has all of those words."
    : "Nothing yet. Write a prompt and press Generate, or drop an earlier result here to restore its settings.";
  setViewable([...found].filter(result => result.job.status === "completed"));
}

const moveFocus = (across, down) => event => {
  const frames = $$("article:not([hidden]) .frame", gallery);
  const columns = getComputedStyle(gallery).gridTemplateColumns.split(" ").length;
  frames[frames.indexOf($(".frame", event.target.closest("article"))) + across + down * columns]?.focus();
};

/** Clears the search, which could hide a new job, and scrolls to where that job will be. */
export function showNewest() {
  search.value = "";
  $("#results").scrollIntoView({block: "start"});
}

search.oninput = render;
jobEvents.addEventListener("change", render);
onKeys(document, {"/": event => !isTyping(event) && !topDialog() && search.focus()});
onKeys(gallery, {
  ArrowLeft: moveFocus(-1, 0),
  ArrowRight: moveFocus(1, 0),
  ArrowUp: moveFocus(0, -1),
  ArrowDown: moveFocus(0, 1),
});
