// What the loaded model takes, as the server describes it.

import {ApiError, getJson, multipart, request} from "./api.js";

/** The entry of /v1/models. */
export let model;
/** The schema of each setting that the model takes, by name. */
export let schemas;

/** Returns whether the server has started since the last call. */
export async function loadModel() {
  const [latest] = (await getJson("v1/models")).data;
  if (JSON.stringify(latest) === JSON.stringify(model)) return false;
  const {components} = await getJson("openapi.json");
  const {properties} = components.schemas[latest.makes_video ? "VideoRequest" : "ImageRequest"];
  const resolved = schema => components.schemas[schema.$ref?.split("/").pop()] ?? schema;
  const fields = Object.entries(properties).map(([name, schema]) => [name, resolved(schema)]);
  schemas = Object.fromEntries(fields.filter(([, schema]) => "x-group" in schema));
  model = latest;
  return true;
}

export const inputNamed = field => model.inputs.find(input => input.field === field);

/** The input that a strength starts from, and that a mask belongs to. */
export const startField = () => (model.makes_video ? "video" : "input_reference");

/** A browser shows a body that is refused for its size as a lost connection, so the size is checked here. */
export async function post(path, fields) {
  const body = multipart(fields);
  if (body.size > model.max_body_bytes) {
    throw new ApiError(`The files are over the server's limit of ${model.max_body_bytes / 2 ** 20} MiB.`, 413);
  }
  return (await request(path, {method: "POST", body})).json();
}
