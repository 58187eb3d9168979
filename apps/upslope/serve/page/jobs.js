// The page's copy of the server's jobs.

import {getBlob, getJson, request} from "./api.js";

/** Each list has the newest job first. */
const lists = {videos: [], images: []};
/** A list that was already on its way must not bring these back. */
const deleted = new Set();

/** This fires "change" after each look at the server. */
export const jobEvents = new EventTarget();

const pathOf = job => `v1/${job.object}s/${job.id}`;
export const isFinished = job => job.status === "completed" || job.status === "failed";
const isActive = job => !isFinished(job) && !job.waits_for;

export const allJobs = () => Object.values(lists).flat().filter(job => !deleted.has(job.id))
  .sort((a, b) => b.created_at - a.created_at);
export const activeJobs = () => allJobs().filter(isActive);

/** A result is one picture or clip of a job. A job that has not completed stands as one. */
export const resultsOf = job => Array.from({length: job.status === "completed" ? job.n : 1}, (_, index) => ({
  job,
  index,
  key: `${job.id}/${index}`,
  seed: String(BigInt(job.request.seed ?? job.settings.seed) + BigInt(index)),
}));

/** Reads pages until the rest of the list is known and cannot change, or with `isWhole` to the end. */
async function readList(kind, isWhole) {
  const fresh = [];
  for (let limit = isWhole ? 100 : 8, after = ""; ; limit = 100) {
    const page = await getJson(`v1/${kind}?limit=${limit}&after=${after}`);
    fresh.push(...page.data);
    if (!page.has_more) return fresh;
    after = page.last_id;
    const place = lists[kind].findIndex(job => job.id === after);
    const rest = lists[kind].slice(place + 1);
    if (!isWhole && place >= 0 && !rest.some(isActive)) return [...fresh, ...rest];
  }
}

export async function syncJobs(isWhole) {
  await Promise.all(Object.keys(lists).map(async kind => { lists[kind] = await readList(kind, isWhole); }));
  jobEvents.dispatchEvent(new Event("change"));
}

export async function deleteJob(job) {
  await request(pathOf(job), {method: "DELETE"}).catch(error => { if (error.status !== 404) throw error; });
  deleted.add(job.id);
  jobEvents.dispatchEvent(new Event("change"));
}

/** The Blob is empty if there is no preview yet. */
export const previewOf = job => getBlob(`${pathOf(job)}/preview`);

export function uploadsOf(job, field) {
  const path = `${pathOf(job)}/content?variant=${field === "video" ? "input_video" : field}`;
  return Promise.all(Array.from({length: job.uploads[field] ?? 0}, (_, index) => getBlob(`${path}&index=${index}`)));
}

const mostCached = 100;
/** The Map's order is that of last use. */
const cache = new Map();

export async function fileOf({job, index, key}) {
  const file = cache.get(key) ?? getBlob(`${pathOf(job)}/content?index=${index}`);
  cache.delete(key);
  cache.set(key, file);
  if (cache.size > mostCached) cache.delete(cache.keys().next().value);
  return file.catch(error => {
    cache.delete(key);
    throw error;
  });
}
