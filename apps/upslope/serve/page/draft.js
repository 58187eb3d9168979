// Keeps each model's form in the browser. Values go to localStorage, which is written at once, and files to IndexedDB.

import {model} from "./model.js";

const keyName = () => `upslope ${location.pathname} draft of ${model.id}`;

const outcomeOf = request => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

const opening = indexedDB.open("upslope");
opening.onupgradeneeded = () => opening.result.createObjectStore("files");
const database = outcomeOf(opening);
const fileStore = async mode => (await database).transaction("files", mode).objectStore("files");

export const saveValues = values => localStorage.setItem(keyName(), JSON.stringify(values));
export const savedValues = () => JSON.parse(localStorage.getItem(keyName()));

export const saveFiles = async files => outcomeOf((await fileStore("readwrite")).put(files, keyName()));
export const savedFiles = async () => await outcomeOf((await fileStore("readonly")).get(keyName())) ?? {};
