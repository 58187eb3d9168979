// A result in the gallery. It holds its picture or clip only while it is near the screen.

import {actionButtons, enableActionKeys} from "./actions.js";
import {$, button, element} from "./dom.js";
import {resultType} from "./drop.js";
import {fileOf, isFinished, previewOf} from "./jobs.js";
import {mediaOf, release, showIn} from "./media.js";
import {model} from "./model.js";
import {view} from "./viewer.js";
import {summaryOf} from "./wording.js";

export class Tile {
  #isNear = false;
  #isLoading = false;
  /** The status and the model that the buttons were made for, and the status that the media shows. */
  #built = {};
  #loadedStatus = null;

  constructor({job, key}) {
    this.frame = button({className: "frame", ariaLabel: `View ${job.prompt}`});
    this.frame.onclick = () => this.isMade && view(this.result);
    this.frame.ondragstart = event => event.dataTransfer.setData(resultType, key);
    this.element = element("article", {},
      this.frame,
      element("progress", {max: 100, ariaLabel: "Progress"}),
      element("p", {className: "prompt", title: job.prompt}, job.prompt),
      element("p", {className: "summary quiet"}),
      element("p", {className: "warnings", title: job.warnings.join("\n")}, job.warnings.join("\n")),
      element("div", {className: "actions"}));
    enableActionKeys(this.element);
  }

  get isMade() {
    return this.result.job.status === "completed";
  }

  update(result) {
    const {job} = result;
    const isChanged = job !== this.result?.job;
    this.result = result;
    if (isChanged) {
      Object.assign($("progress", this.element), {value: job.progress, hidden: isFinished(job)});
      $(".summary", this.element).textContent = summaryOf(result);
    }
    if (this.#built.status !== job.status || this.#built.model !== model) this.#build();
    this.#load();
  }

  setNear(isNear) {
    this.#isNear = isNear;
    if (isNear) return this.#load();
    showIn(this.frame);
    this.#loadedStatus = null;
  }

  #build() {
    const {status} = this.result.job;
    this.#built = {status, model};
    this.element.className = status;
    Object.assign(this.frame, {draggable: this.isMade, ariaDisabled: !this.isMade});
    const actions = $(".actions", this.element);
    if (actions.contains(document.activeElement)) this.frame.focus({preventScroll: true});
    actions.replaceChildren(...actionButtons(this.result, {showsLabels: false}));
  }

  async #load() {
    const {job} = this.result;
    const isWanted = this.isMade ? this.#loadedStatus !== job.status : job.status === "in_progress" && !document.hidden;
    if (!isWanted || !this.#isNear || this.#isLoading) return;
    this.#isLoading = true;
    try {
      const file = await (this.isMade ? fileOf(this.result) : previewOf(job));
      if (file.size === 0) return;
      const media = await mediaOf(file, {alt: job.status === "completed" ? "Result" : "Preview"});
      if (!this.#isNear) return release(media);
      showIn(this.frame, media);
      this.#loadedStatus = job.status;
    } catch {
      if (job.status === "completed") showIn(this.frame, "This cannot be shown now.");  // The next update tries again.
    } finally {
      this.#isLoading = false;
      if (this.result.job.status !== job.status) this.#load();
    }
  }
}
