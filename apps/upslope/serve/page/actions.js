// What can be done with a result. The gallery and the viewer offer the same actions.

import {isPicked, pick} from "./compare.js";
import {$, button, element, icon} from "./dom.js";
import {filling} from "./fields.js";
import {deleteJob, fileOf, isFinished} from "./jobs.js";
import {animate, canAnimate, canEdit, edit, useSettings} from "./reuse.js";
import {fileNameOf} from "./wording.js";

async function download(result) {
  const file = await fileOf(result);
  const href = URL.createObjectURL(file);
  element("a", {href, download: fileNameOf(result, file.type)}).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function remove({job}) {
  const question = job.n > 1 ? `Delete all ${job.n} pictures of this job?` : "Delete this result?";
  if (job.status !== "completed" || confirm(question)) await deleteJob(job);
}

const inForm = fill => filling(result => {
  $("#viewer").close();
  return fill(result);
});

function actionsFor(result) {
  const {job} = result;
  const isMade = job.status === "completed";
  const animateLabel = job.object === "video" ? "Continue this" : "Animate this";
  return [
    {label: "Use settings", symbol: "reuse", key: "U", run: inForm(useSettings)},
    isMade && canEdit(result) && {label: "Edit this", symbol: "edit", key: "E", run: inForm(edit)},
    isMade && canAnimate() && {label: animateLabel, symbol: "animate", key: "A", run: inForm(animate)},
    isMade && {label: "Compare", symbol: "compare", key: "C", run: pick},
    isMade && {label: "Download", symbol: "download", key: "D", run: download},
    isFinished(job) && {label: "Delete", symbol: "delete", key: "Delete", run: remove},
    !isFinished(job) && {label: "Cancel", symbol: "close", key: "Delete", run: remove},
  ].filter(Boolean);
}

export function actionButtons(result, {showsLabels}) {
  return actionsFor(result).map(({label, symbol, key, run}) => button({
    className: showsLabels ? symbol : `icon ${symbol}`,
    value: result.key,
    title: `${label} (${key})`,
    ariaLabel: label,
    ariaKeyShortcuts: key,
    ariaPressed: run === pick ? isPicked(result) : null,
    onclick: () => run(result),
  }, icon(symbol), showsLabels && label));
}

/** Lets the keys of the action buttons in a container work while the focus is in it. */
export function enableActionKeys(container) {
  container.addEventListener("keydown", event => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
    const action = $(`[aria-keyshortcuts="${CSS.escape(event.key)}" i]`, container);
    if (!action) return;
    event.preventDefault();
    action.click();
  });
}
