// Starts the page, and keeps it in step with the server.

import {hasKey, setKey} from "./api.js";
import {$, $$, clamp} from "./dom.js";
import {form} from "./fields.js";
import {buildForm} from "./form.js";
import {showNewest} from "./gallery.js";
import {activeJobs, jobEvents, syncJobs} from "./jobs.js";
import {loadModel, model} from "./model.js";
import {complain, dismiss} from "./notice.js";
import {joined, progressOf} from "./wording.js";

/** The milliseconds between looks at the server. Only a whole look finds old jobs that expired or were deleted. */
const pauses = {busy: 400, idle: 3000, unreachable: 1000, whole: 60_000};

const unlock = $("#unlock");
let wake = () => {};
let wholeLookAt = -Infinity;

function showActivity(text, className = "") {
  Object.assign($("#activity"), {textContent: text, className});
  document.title = joined(text, "Upslope");
}

function showProgress() {
  const jobs = activeJobs();
  const running = jobs.find(job => job.status === "in_progress");
  const waiting = jobs.filter(job => job.status === "queued").length;
  showActivity(joined(running && progressOf(running), waiting > 0 && `${waiting} waiting`));
}

async function askForKey() {
  for (const dialog of $$("dialog")) dialog.close();
  $("main").hidden = true;
  unlock.hidden = false;
  if (hasKey()) complain("That is not this server's key.");
  unlock.key.select();
  await new Promise(resolve => unlock.addEventListener("submit", resolve, {once: true}));
  setKey(unlock.key.value);
  dismiss();
}

/** The model can only have changed if the server was away, which a busy page would have noticed. */
async function look() {
  const mayHaveRestarted = wholeLookAt === -Infinity || activeJobs().length === 0;
  if (mayHaveRestarted && await loadModel()) {
    wholeLookAt = -Infinity;
    $("#model").textContent = model.id;
    $("#gallery").style.setProperty("--shape", clamp(model.defaults.width / model.defaults.height, 1, 16 / 9));
    await buildForm().catch(error => complain(error.message));
  }
  unlock.hidden = true;
  $("main").hidden = false;
  const isWhole = performance.now() - wholeLookAt > pauses.whole;
  await syncJobs(isWhole);
  if (isWhole) wholeLookAt = performance.now();
}

/** Returns the milliseconds until the next look. */
async function lookOrRecover() {
  try {
    await look();
    return activeJobs().length > 0 ? pauses.busy : pauses.idle;
  } catch (error) {
    wholeLookAt = -Infinity;
    if (error.status !== 401) {
      showActivity(`${error.message} Trying again…`, "error");
      return pauses.unreachable;
    }
    showActivity("");
    await askForKey();
    return 0;
  }
}

async function keepInStep() {
  while (true) {
    const woken = new Promise(resolve => { wake = resolve; });
    const pause = await lookOrRecover();
    await Promise.race([woken, new Promise(resolve => setTimeout(resolve, pause))]);
  }
}

for (const close of $$("dialog .close")) close.onclick = () => close.closest("dialog").close();
unlock.onsubmit = event => event.preventDefault();
jobEvents.addEventListener("change", showProgress);
document.addEventListener("visibilitychange", () => wake());
form.addEventListener("ordered", () => {
  showNewest();
  wake();
});
keepInStep();
